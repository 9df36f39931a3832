"""Forces a case through each plan in several chunks, and checks that it went that way."""

import contextlib

import lossd.torch
from cases import WITHOUT_HEAD

PLANS = ("keep", "keep_part", "row_chunks", "recompute")


def applies(case, plan):
    if case.name in WITHOUT_HEAD:
        return plan == "keep"  # These have no plans, so they run once.
    if plan == "recompute":
        return True
    if (
        "Entropy" in case.name
        and case.options.get("label_smoothing")
        and case.options.get("softcap")
    ):
        return False
    reduced = case.name[0].isupper() and case.options.get("reduction") != "none"
    return plan != "row_chunks" or reduced


def groups(case):
    """The most chunks that the row-chunk plan can make: it keeps sequences or pairs whole."""
    options = case.options
    if "target" in case.inputs and case.inputs["target"].dim() == 2 and not case.distils:
        live = (case.inputs["target"] != options.get("ignore_index", -100)).any(1)
        return int((live if "KTO" in case.name else live.view(2, -1).any(0)).sum())
    if (
        options.get("importance_sampling_level") == "sequence"
        or options.get("loss_type") == "vespo"
    ):
        return int(case.inputs["attention_mask"].any(1).sum())
    return float("inf")


@contextlib.contextmanager
def forced(case, plan, kernels="best", max_rows=3, max_columns=19):
    if case.distils and kernels == "fused":
        kernels = "best"
    limits = {"max_rows": max_rows, "max_columns": max_columns}
    with lossd.torch.execution(plan=plan, kernels=kernels, **limits) as trace:
        yield trace
    if case.name in WITHOUT_HEAD:
        return
    for report in trace.forward:
        assert report.plan == (plan if report.rows else "recompute")
        least = min(3, -(-report.rows // max_rows))
        assert report.chunks >= (min(least, groups(case)) if plan == "row_chunks" else least)
    of_entropy = case.name == "logprobs" and "entropy" in case.options.get("outputs", ())
    declined = plan == "frozen_head" and of_entropy and len(case.upstream) > 1
    for report in trace.backward:
        if report.rows:
            assert report.plan == ("recompute" if declined else plan)
            assert report.plan != "recompute" or report.chunks >= 3


def each_plan(case, kernels="best", **limits):
    """Runs the case under every plan that applies. Yields each run with its trace."""
    for plan in PLANS:
        if applies(case, plan):
            with forced(case, plan, kernels, **limits) as trace:
                run = case.run()
            yield run, trace
