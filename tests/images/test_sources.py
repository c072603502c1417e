from ezpz.store import Store, check_image_tag, record_registry_source, tag_for_registry_image


def test_two_images_with_one_plain_name_get_distinct_tags_that_last():
    store, sources = Store(), ["docker://org/a_b:1", "docker://org_a/b:1"]
    tags = []
    for source in sources:
        tags.append(tag_for_registry_image(source, store))
        check_image_tag(tags[-1])
        record_registry_source(source, tags[-1], store)
    assert tags[0] != tags[1] and tags == [
        tag_for_registry_image(source, store) for source in sources
    ]
