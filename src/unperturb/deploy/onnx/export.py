"""The steps of `unperturb export`: load, trace, check and write."""

from dataclasses import replace

from unperturb._util.files import atomic_write
from unperturb.config.deploy import ExportConfig
from unperturb.defences.defended import Defended
from unperturb.deploy.loading import load_models
from unperturb.deploy.onnx.check import check
from unperturb.deploy.onnx.description import describe
from unperturb.deploy.onnx.graph import Graph, build_graph
from unperturb.models.architectures.classifier import class_names


class OnnxExport:
    def __init__(self, config: ExportConfig) -> None:
        self.config = config
        self.preprocessor, self.classifier = load_models(replace(config, precision="float32", device="cpu"))
        self.preprocessor.check_exportable()

    def trace(self) -> Graph:
        """The graph, with its metadata."""
        config, rounds, method = self.config, self.preprocessor.rounds, self.config.resolve(self.config.method)
        graph = build_graph(self.preprocessor, self.classifier, size=config.sides, noise_input=config.noise_input)
        specs = {
            "method": config.method_name,
            "denoiser": method.denoiser_for(rounds) if rounds else None,
            "classifier": config.classifier,
        }
        labels = None if self.classifier is None else class_names(self.classifier)
        describe(graph.model, self.preprocessor, specs, labels, method.settings)
        return graph

    def write(self, graph: Graph) -> float:
        """Writes the file if the graph agrees with torch, and returns their largest difference."""
        whole = self.preprocessor if self.classifier is None else Defended(self.preprocessor, self.classifier)
        difference = check(graph, whole)
        with atomic_write(self.config.file) as file:
            file.write(graph.model.SerializeToString())
        return difference
