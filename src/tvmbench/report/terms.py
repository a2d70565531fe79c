"""The definitions of terms that an HTML report shows above its table."""

VARIANTS = {
    "case": "a small program with its inputs",
    "variant": "one way to compile and run a case",
    "fusion on, off": "TVM's default pipeline, with and without operator fusion",
    "plain": "tvm.compile without a pipeline argument",
    "stock": "no schedule added",
    "dlight": "with TVM's dlight schedule rules",
    "tuned": "with tvmbench's schedule rules",
}
STATUSES = {
    "pass": "the values are correct, and the metrics match the case's expectations",
    "fail": "a check failed, and the failure is not a known defect",
    "error": "tvmbench could not perform the check, which is not a verdict on TVM",
    "unverified": "a check needs a capability that tvmbench lacks with this TVM",
    "known": "a check failed because of a TVM defect that the case records",
    "compiled": "the variant was compiled, but could not be run on this machine",
    "regression": "a check, metric or time regressed beyond its limit, which fails the run",
    "broke": "a check that passed now fails",
    "slower": "the time increased",
    "undecided": "the slowdown may exceed the limit",
    "failing": "a check fails on both sides, and the failure is not a known defect",
    "fixed": "a check that failed now passes",
    "faster": "the time decreased",
    "changed": "the code or a metric differs",
    "inconclusive": "the times were too noisy for a verdict",
    "recovered": "a later commit undid a regression",
    "same": "no difference was detected",
    "skip": "the variant was not compared",
}
