"""The plugin that fails unexpected skips."""

import pytest

import skips

pytest_plugins = ["pytester"]

TESTS = {
    "test_package_missing": "import a_package_that_nobody_has",
    "test_reasons": """
        import pytest

        def test_runs(): pass
        def test_expected(): pytest.skip("needs a Hopper GPU")
        def test_unexpected(): pytest.skip("needs prometheus")
        @pytest.mark.skip(reason="flaky")
        def test_marked(): pass
    """,
}


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [([], {"skipped": 4}), (["--strict-skips"], {"skipped": 1, "failed": 1, "errors": 2})],
)
def test_only_a_strict_run_fails_unexpected_skips(flags, outcomes, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(**TESTS)
    result = pytester.runpytest_inprocess(
        *flags, "--continue-on-collection-errors", plugins=[skips]
    )
    result.assert_outcomes(passed=1, **outcomes)
