import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
import morec_jax.data

for module in pkgutil.walk_packages(morec_jax.data.__path__, "morec_jax.data."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_the_data_package_imports_no_jax():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True, check=True, timeout=120
    )
    module_names = set(result.stdout.split())
    assert {"morec_jax.data.prepare", "morec_jax.data.store.event_store"} <= module_names
    assert module_names.isdisjoint({"jax", "jaxlib", "flax"})
