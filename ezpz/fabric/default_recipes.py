"""Makes fabric recipes for a cluster whose site file has none, from its network adapters."""

import functools
from dataclasses import replace

from ezpz.cluster.sites.schema import ANY_PROVIDER, FabricRecipe, SiteFabric

VERBS_DEVICES = "/dev/infiniband/*"
IMAGE_RECIPE = "image"
"""The name of the recipe that adds nothing of the host's."""
USER_RECIPE = "own"
"""The name of the recipe that is made from the user's own variables."""
DEFAULT_RECIPE_NAMES = (IMAGE_RECIPE, "cxi", "cxi-auto", "cxi-plain", "efa", "psm3", "verbs")

_SOURCE = "Made by ezpz from this node's devices"
_recipe = functools.partial(FabricRecipe, _SOURCE)
_DEVICES = {"cxi": ["/dev/cxi*", "/dev/gdrdrv"], "efa": [VERBS_DEVICES, "/dev/gdrdrv"]}
# What the sites with Slingshot set for NCCL and RCCL.
_CXI_TUNING = {
    "NCCL_NET_GDR_LEVEL": "PHB",
    "NCCL_CROSS_NIC": "1",
    "FI_CXI_DISABLE_HOST_REGISTER": "1",
    "FI_CXI_DEFAULT_CQ_SIZE": "131072",
}
_USUAL_FOLDERS = [
    "$LD_LIBRARY_PATH",
    "/opt/cray/libfabric/*/lib64",
    "/opt/amazon/ofi-nccl/lib*",
    "/opt/amazon/ofi-nccl/lib/*",
    "/opt/amazon/efa/lib*",
    "/usr/lib64",
]


def default_fabric_recipes(vendor: str | None, provider: str, name: str) -> SiteFabric:
    """Return ezpz's default network configurations for a GPU vendor and a detected network."""
    if provider == "verbs":
        recipes = _on_verbs(vendor)
    elif provider:
        hosts = _on_hosts_libfabric(provider, vendor)
        recipes = _tuned(hosts) if provider == "cxi" and hosts.plugin else [hosts]
        recipes.append(_recipe(name=IMAGE_RECIPE, provider=provider, devices=_DEVICES[provider]))
    else:  # Someone else's image may bring a plugin, for a network that ezpz does not know.
        recipes = [_recipe(name=IMAGE_RECIPE, provider=ANY_PROVIDER)]
    return SiteFabric(_SOURCE, name=name, recipes=recipes)


def _on_verbs(vendor: str | None) -> list[FabricRecipe]:
    verbs = _recipe(name="verbs", devices=[VERBS_DEVICES])
    if vendor != "xpu":
        # No provider is named, since an image may bring a vendor's plugin with a name of its own.
        return [replace(verbs, required={"NCCL_NET": "IB"})]
    # Without PSM3_HAL, psm3 may run on sockets under its own name.
    psm3 = {"FI_PROVIDER": "psm3", "PSM3_HAL": "verbs"}
    return [
        replace(verbs, provider="verbs", variables={"FI_PROVIDER": "verbs"}),
        replace(verbs, name="psm3", provider="psm3", variables=psm3),
    ]


def _on_hosts_libfabric(provider: str, vendor: str | None) -> FabricRecipe:
    recipe = _recipe(name=provider, provider=provider, devices=_DEVICES[provider])
    recipe.library_path, recipe.variables = _USUAL_FOLDERS, {"FI_PROVIDER": provider}
    if provider == "cxi":  # Its default monitor can deadlock with a GPU's allocator.
        recipe.variables = {**recipe.variables, "FI_MR_CACHE_MONITOR": "userfaultfd"}
    if vendor == "xpu":
        recipe.preload = ["libfabric.so.1"]
    else:
        recipe.plugin = "librccl-net.so" if vendor == "rocm" else "libnccl-net.so"
    return recipe


def _tuned(plain: FabricRecipe) -> list[FabricRecipe]:
    """Return Slingshot's recipes for NCCL, with the sites' settings first."""
    settings = {
        "cxi": _CXI_TUNING,
        # Users report that new plugins do not start on libfabric 2.3 without it. It costs threads.
        "cxi-auto": {**_CXI_TUNING, "OFI_NCCL_PROGRESS_MODEL": "AUTO"},
        "cxi-plain": {},
    }
    return [
        replace(plain, name=name, variables={**plain.variables, **more})
        for name, more in settings.items()
    ]
