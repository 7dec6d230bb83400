"""The steps of `unperturb export`: load, trace, check and write."""

from dataclasses import replace

from unperturb._util.errors import UnperturbError
from unperturb._util.files import atomic_write
from unperturb.config.deploy import ExportConfig
from unperturb.defences.defended import Defended
from unperturb.defences.loading import build_defence
from unperturb.defences.preprocessor import Preprocessor, as_preprocessor
from unperturb.deploy.loading import load_models
from unperturb.deploy.onnx.check import check
from unperturb.deploy.onnx.description import describe
from unperturb.deploy.onnx.graph import Graph, build_graph
from unperturb.models.architectures.classifier import Classifier, class_names
from unperturb.models.formats.classifiers import load_classifier


class OnnxExport:
    def __init__(self, config: ExportConfig) -> None:
        self.method = config.resolve(config.method)
        screened = self.method.screened
        precision = screened.precision if screened and config.precision == "auto" else config.precision
        self.config = replace(config, precision="int8" if precision == "int8" else "float32", device="cpu")
        self.whole: Preprocessor | Defended
        if config.classifier is None:
            self.whole, self.classifier = load_models(self.config)
            self.preprocessor = self.whole
        else:
            self.classifier = load_classifier(config.classifier, device="cpu", trust_code=config.trust_code)
            defence = build_defence(self.method, self.classifier, self.config.precision, "cpu")
            if not isinstance(defence, Defended):
                raise UnperturbError(f"{config.method_name} must turn images into images to be exported")
            self.whole, self.preprocessor = defence, as_preprocessor(defence.purifier)
        self.preprocessor.check_exportable()

    def trace(self) -> Graph:
        """The graph, with its metadata."""
        config, rounds = self.config, self.preprocessor.rounds
        graph = build_graph(self.whole, size=self._sides(), noise_input=config.noise_input)
        specs = {
            "method": config.method_name,
            "denoiser": self.method.denoiser_for(rounds) if rounds else None,
            "classifier": config.classifier,
        }
        labels = None if self.classifier is None else class_names(self.classifier)
        describe(graph.model, graph.preprocessor, specs, labels, self.method.settings)
        return graph

    def _sides(self) -> tuple[int, int] | None:
        """A gate's thresholds hold only at the size at which they were set."""
        size, given = self.method.screened.size if self.method.screened else "auto", self.config.sides
        is_sized = isinstance(self.classifier, Classifier)
        if size == "auto" or (size == "native" and not is_sized):
            return given
        if is_sized or given not in (None, (int(size),) * 2):
            advice = "screen again with --size auto" if is_sized else "leave out --size"
            raise UnperturbError(
                f"the gate's thresholds were set at --size {size}, which this file would not keep to: {advice}"
            )
        return int(size), int(size)

    def write(self, graph: Graph) -> float:
        """Writes the file if the graph agrees with torch, and returns their largest difference."""
        difference = check(graph, in_int8=self.preprocessor.describe().get("precision") == "int8")
        with atomic_write(self.config.file) as file:
            file.write(graph.model.SerializeToString())
        return difference
