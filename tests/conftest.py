import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# The models here are tiny. With a pool of threads in each of pytest's processes, the threads only wait on each other.
for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

gc.set_threshold(100_000)  # torch and transformers keep a million objects, which frequent collections would walk again

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUDIENCE_REG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_cache(private_cache, tmp_path_factory):
    """Every load prunes the cache, which takes the longer the more it holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUDIENCE_REG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def little_to_search():
    """Every trainer collects garbage, and would search all that earlier modules imported and compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("AUDIENCE_REG_DATA")
    if not folder:
        pytest.skip("set AUDIENCE_REG_DATA to the folder of public data sets")
    return Path(folder)
