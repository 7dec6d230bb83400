"""`Classifier.resize` in ONNX. It branches on the image's size, so a trace would hold for one size only."""

import onnx

from unperturb.deploy.onnx.noise import NOISE
from unperturb.deploy.onnx.tracing import OPSET
from unperturb.models.architectures.classifier import WIDEST, Preprocessing

_MODES = {"bicubic": "cubic", "bilinear": "linear"}


def resizing(preprocessing: Preprocessing) -> onnx.ModelProto:
    """Antialiased, torch's kernels are Pillow's: a = -0.5, with no weight outside the image."""
    height, width = preprocessing.size
    if isinstance(resize := preprocessing.resize, int):
        target = f"""
            short = ReduceMin(given)
            widest = Constant<value_int = {WIDEST}>()
            longest = Mul(short, widest)
            kept = Min(given, longest)
            {_centre_crop("strip", "images", have="given", want="kept")}
            side = Constant<value_int = {resize}>()
            scaled = Mul(kept, side)
            target = Div(scaled, short)"""
    else:
        target = f"""
            strip = Identity(images)
            target = Constant<value_ints = [{resize[0]}, {resize[1]}]>()"""
    return onnx.parser.parse_model(f"""
        <opset_import: ["" : {OPSET}]>
        resizing (float[N, C, H, W] images) => (float[N, C, {height}, {width}] result) {{
            axes = Constant<value_ints = [2, 3]>()
            half = Constant<value_float = 0.5>()
            size = Constant<value_ints = [{height}, {width}]>()
            given = Shape<start = 2>(images)
            {target}
            enough = Max(target, size)
            gaps = Sub(given, size)
            gap = ReduceL1(gaps)
            differs = Cast<to = {onnx.TensorProto.BOOL}>(gap)
            sides = Where(differs, enough, size)
            leading = Shape<end = 2>(images)
            sizes = Concat<axis = 0>(leading, sides)
            resized = Resize<
                mode = "{_MODES[preprocessing.interpolation]}",
                antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1
            >(strip, , , sizes)
            {_centre_crop("cropped", "resized", have="sides", want="size")}
            black = Constant<value_float = 0.0>()
            white = Constant<value_float = 1.0>()
            result = Clip(cropped, black, white)
        }}""")


def take_noise_of_any_size(model: onnx.ModelProto) -> None:
    """Crops or repeats the noise input to the size that it declares, which it then leaves free.

    Files of the first release purified before they resized, so their callers pass noise of the images' size.
    """
    sides = model.graph.input[1].type.tensor_type.shape.dim[3:]
    nodes, source = [], NOISE
    for axis, (side, name) in enumerate(zip(sides, ("noise_height", "noise_width"), strict=True), start=3):
        nodes += [
            onnx.helper.make_node("Constant", [], [f"{name}.places"], value_ints=range(side.dim_value)),
            onnx.helper.make_node("Shape", [NOISE], [f"{name}.given"], start=axis, end=axis + 1),
            onnx.helper.make_node("Mod", [f"{name}.places", f"{name}.given"], [f"{name}.wrapped"]),
            onnx.helper.make_node("Gather", [source, f"{name}.wrapped"], [f"{name}.fitted"], axis=axis),
        ]
        side.dim_param, source = name, f"{name}.fitted"
    for node in model.graph.node:
        node.input[:] = [source if each == NOISE else each for each in node.input]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)


def _centre_crop(out: str, images: str, *, have: str, want: str) -> str:
    """ONNX rounds a half to even, as Python does."""
    return f"""
        {out}_spare = Sub({have}, {want})
        {out}_float = Cast<to = {onnx.TensorProto.FLOAT}>({out}_spare)
        {out}_margin = Mul({out}_float, half)
        {out}_whole = Round({out}_margin)
        {out}_start = Cast<to = {onnx.TensorProto.INT64}>({out}_whole)
        {out}_end = Add({out}_start, {want})
        {out} = Slice({images}, {out}_start, {out}_end, axes)"""
