"""Concurrent calls of `fit_state_space`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import ThreadpoolController

import identax as ix
from identax.model_selection.selection import ModelSelector

TIMEOUT_SECONDS = 120
U, NOISE = np.random.default_rng(0).normal(size=(2, 1000))


def get_blas_thread_counts():
    return [info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()]


def test_overlapping_fits_restore_blas_threads_and_match_a_serial_fit(monkeypatch):
    y = ix.LinearModel(0.8, 1, 1).simulate(U) + 0.1 * NOISE
    expected, initial_counts = ix.fit_state_space(U, y), get_blas_thread_counts()
    if max(initial_counts, default=1) == 1:
        pytest.skip("BLAS has one thread already")
    entered, resume = threading.Semaphore(0), [threading.Event(), threading.Event()]
    pending, select_model, counts_during_fit = iter(resume), ModelSelector.select_model, []

    def select_when_resumed(*args, **kwargs):
        event = next(pending)
        entered.release()
        assert event.wait(TIMEOUT_SECONDS)
        counts_during_fit.extend(get_blas_thread_counts())
        return select_model(*args, **kwargs)

    monkeypatch.setattr(ModelSelector, "select_model", select_when_resumed)
    with ThreadPoolExecutor(2) as pool:
        futures = []
        for _ in resume:
            futures.append(pool.submit(ix.fit_state_space, U, y))
            assert entered.acquire(timeout=TIMEOUT_SECONDS)
        # The first call to enter exits first, which is not the order of nested contexts.
        for event, future in zip(resume, futures, strict=True):
            event.set()
            assert_array_equal(future.result().model.kernel, expected.model.kernel)
        assert set(counts_during_fit) == {1}
        assert get_blas_thread_counts() == initial_counts
        covariances = pool.map(lambda fit: fit.covariance, [futures[0].result()] * 2)
        assert_array_equal(list(covariances), [expected.covariance] * 2)
