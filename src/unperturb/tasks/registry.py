"""The tasks by name."""

from unperturb._util.choices import Entry, Registry

TASKS = Registry(
    "task",
    {
        "classify": Entry("one class of several", "unperturb.tasks.classify:Classify"),
        "binary": Entry("one logit, which is positive for class 1", "unperturb.tasks.classify:Binary"),
        "multilabel": Entry("a logit for each label", "unperturb.tasks.multilabel:Multilabel"),
        "embed": Entry("a vector that must stay near the image's own", "unperturb.tasks.embed:Embed"),
        "detect": Entry("boxes that must still be found", "unperturb.tasks.detect:Detect"),
        "segment": Entry("pixels that must keep their class", "unperturb.tasks.segment:Segment"),
        "generate": Entry("text that must stay the same", "unperturb.tasks.generate:Generate"),
        "labels": Entry("a label with no scores", "unperturb.tasks.labels:Labels"),
    },
)
