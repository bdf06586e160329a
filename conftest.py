import gc
import os

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

import identax as ix

# The tests compile hundreds of programs and run each briefly. These halve the time to compile.
_FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
_FLAGS += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", " ".join(_FLAGS))
# On a GPU the workers share its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing makes millions of small objects, and little garbage.
gc.set_threshold(100_000, 20, 100)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _share_programs(tmp_path_factory, worker_id):
    """Most of the suite's time is compilation, so modules and workers share what they compile."""
    root = tmp_path_factory.getbasetemp()
    directory = (root if worker_id == "master" else root.parent) / "jax"
    # With this variable set, the cache also serves later runs.
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(directory))
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(ix=ix, np=np)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Hundreds of compiled programs would take gigabytes."""
    yield
    jax.clear_caches()
