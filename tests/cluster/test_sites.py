import dataclasses
import json
import os
import tomllib
from pathlib import Path

import pytest
from support import ROOT, ezpz, refusal

from ezpz.cluster.sites import built_in_sites, choose_site, detect_built_in_site
from ezpz.cluster.sites.schema import SiteSection

FORMAT_1_SITES = ROOT / "tests/formats/format-1/sites"


def write(name, text):
    folder = Path(os.environ["XDG_CONFIG_HOME"], "ezpz/sites")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize("site", built_in_sites(), ids=lambda site: site.key)
def test_every_fact_has_a_source_and_what_is_shown_reads_back(site):
    sections = [value for value in vars(site).values() if isinstance(value, SiteSection)]
    for section in (*sections, *site.directives, *site.fabric.recipes):
        assert section.source or vars(section) == vars(type(section)())
    Path("copy.toml").write_text(shown := ezpz("site", "show", site.key).stdout)
    if site.fabric.name:  # It is shown even where it has its default, false.
        assert tomllib.loads(shown)["fabric"]["has_run"] is site.fabric.has_run
    copy = choose_site("copy.toml", "", {})
    for key, section in vars(site).items():
        if isinstance(section, SiteSection):
            assert as_data(getattr(copy, key)) == as_data(section)


def as_data(section):
    return json.dumps(dataclasses.asdict(section))


def test_a_users_file_extends_its_namesake_and_the_runtime_ignores_it():
    write("polaris.toml", b"\xef\xbb\xbf[fabric.variables]\r\nNCCL_CROSS_NIC = 0\r\n")
    site = choose_site(None, "x3005c0s1b0n0", os.environ)
    variables = site.fabric.recipes[0].variables
    assert variables["NCCL_CROSS_NIC"] == "0" and "FI_MR_CACHE_MONITOR" in variables
    assert site.gpus.per_node == 4
    built_in = detect_built_in_site("x3005c0s1b0n0", os.environ)
    assert built_in.fabric.recipes[0].variables["NCCL_CROSS_NIC"] == "1"


def test_a_file_with_no_recipes_is_one_itself_before_those_it_inherits():
    text = '[fabric]\nlibrary_path = ["/mine"]\nvariables = { NCCL_PROTO = "LL" }\n'
    write("polaris.toml", text)
    site, _, old, new = choose_site("polaris", "", os.environ).fabric.recipes
    assert (site.name, site.library_path, site.plugin) == ("site", ["/mine"], "libnccl-net.so")
    assert "v1.9" in new.library_path[0] and "v1.6" in old.library_path[0]
    assert old.library_path[-1] == "/mine" and old.variables["NCCL_PROTO"] == "LL"
    write("lab.toml", text + 'name = "Labnet"\nplugin = "libnccl-net.so"')
    (recipe,) = choose_site("lab", "", os.environ).fabric.recipes
    assert (recipe.name, recipe.provider, recipe.needed_libs) == ("site", "", ["libnccl-net.so"])


@pytest.mark.parametrize("file", sorted(FORMAT_1_SITES.glob("*.toml")), ids=lambda file: file.stem)
def test_a_site_file_of_the_first_release_is_tried_as_it_was_and_spoils_no_new_recipe(file):
    built_in = choose_site(file.stem, "", os.environ).fabric.recipes
    write(file.name, file.read_text())
    old = tomllib.loads(file.read_text())["fabric"]
    first, *rest = choose_site(file.stem, "", os.environ).fabric.recipes
    assert old.get("variables", {}).items() <= first.variables.items()
    for key in {"plugin", "libraries", "library_path", "engine_flags", "modules"} & old.keys():
        assert getattr(first, key) == old[key]
    for now, before in zip(rest, built_in, strict=True):
        for key in ("name", "needed_libs", "engine_flags", "modules"):
            assert list(getattr(now, key)) == list(getattr(before, key))
        assert list(now.library_path[:1]) == list(before.library_path[:1])


def test_a_new_site_is_detected_first_and_can_be_overridden():
    write("lab.toml", 'extends = "Frontier"\n[detect]\nhost = ".*"\n[gpus]\nper_node = 2\n')
    listed = json.loads(ezpz("site", "list", "--json").stdout)
    assert [(row["site"], row["gpus"]) for row in listed if row["is_here"]] == [("lab", "2 rocm")]
    assert choose_site(None, "frontier00001", os.environ).name == "lab"
    assert choose_site("none", "a", os.environ) is None
    assert choose_site(None, "a", {**os.environ, "EZPZ_SITE": "AURORA"}).name == "Aurora"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[storage]\nlokal = '/x'", "unknown key storage.lokal; did you mean local?"),
        ("[gpus]\nper_node = '4'", "gpus.per_node cannot be '4'; write a whole number"),
        ("[gpus]\nvendor = 'nvidia'", "choose cuda, rocm, xpu"),
        ("[storage]\nshared = '/data'", "a list of texts"),
        ("[detect]\nhost = 'n('", "no regular expression"),
        ("[directives]\ntext = '-C x'", "[[directives]]"),
        ("[fabric.recipes]\nname = 'a'", "[[fabric.recipes]]"),
        ("[[fabric.recipes]]\nname = 'tcp'", "cannot be named tcp"),
        ("[[fabric.recipes]]\nprovider = 'cxi'", "give each a name of its own"),
        ("[[fabric.recipes]]\nname = 'a'\n[[fabric.recipes]]\nname = 'a'", "a name of its own"),
        ("[[fabric.recipes]]\nname = 'a'\npreloads = []", "did you mean preload?"),
        ("[fabric]\nlibraries = 'a'", "fabric.libraries cannot be 'a'"),
        ("extends = 'aurura'", "did you mean aurora?"),
        ("name = Lab", "is not TOML"),
        ("name = 'é'".encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message):
    write("lab.toml", text)
    line = refusal("launch", "true")
    assert "lab.toml" in line and message in line


def test_a_misspelt_name():
    assert "did you mean polaris?" in refusal("launch", "--site", "polars", "true")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_any_name_is_shown_under_an_ascii_locale(encoding):
    write("lab.toml", "name = 'Zürich λ'\r\n".encode(encoding))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    shown = ezpz("site", "show", "lab", env=ascii_only, encoding="utf-8").stdout
    assert tomllib.loads(shown)["name"] == "Zürich λ"
