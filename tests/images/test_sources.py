from ezpz.images.sources import remember_source, tag_for
from ezpz.images.store import Store, check_tag


def test_two_images_with_one_plain_name_get_distinct_tags_that_last():
    store, sources = Store(), ["docker://org/a_b:1", "docker://org_a/b:1"]
    tags = []
    for source in sources:
        tags.append(tag_for(source, store))
        check_tag(tags[-1])
        remember_source(source, tags[-1], store)
    assert tags[0] != tags[1] and tags == [tag_for(source, store) for source in sources]
