"""`Classifier.resize` in ONNX. It branches on the image's size, so a trace would hold for one size only."""

from collections.abc import Sequence

import onnx

from unperturb.deploy.onnx.tracing import OPSET
from unperturb.models.architectures.classifier import WIDEST, Preprocessing

# Each kernel's polynomials in the distance, up to 1 and from there to 2. The cubic is Keys's, with a = -0.5.
_KERNELS = {"bicubic": ((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)), "bilinear": ((-1, 1), (0, 0))}
_FLOAT = f"Cast<to = {onnx.TensorProto.FLOAT}>"


def resizing(preprocessing: Preprocessing) -> onnx.ModelProto:
    """As two matrix products, since OpenVINO, for one, silently ignores the antialiasing of ONNX's `Resize`."""
    height, width = preprocessing.size
    if isinstance(resize := preprocessing.resize, int):
        target = f"""
            short = ReduceMin(given)
            widest = Constant<value_int = {WIDEST}>()
            longest = Mul(short, widest)
            kept = Min(given, longest)
            {_margins("start", have="given", want="kept")}
            end = Add(start, kept)
            strip = Slice(images, start, end, axes)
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
            zero = Constant<value_float = 0.0>()
            half = Constant<value_float = 0.5>()
            one = Constant<value_float = 1.0>()
            two = Constant<value_float = 2.0>()
            second_axis = Constant<value_ints = [1]>()
            size = Constant<value_ints = [{height}, {width}]>()
            given = Shape<start = 2>(images)
            {target}
            enough = Max(target, size)
            gaps = Sub(given, size)
            gap = ReduceL1(gaps)
            differs = Cast<to = {onnx.TensorProto.BOOL}>(gap)
            sides = Where(differs, enough, size)
            have = Shape<start = 2>(strip)
            {_margins("crop", have="sides", want="size")}
            {_weights("down", 0, preprocessing.interpolation)}
            {_weights("across", 1, preprocessing.interpolation)}
            shorter = MatMul(down, strip)
            columns = Transpose(across)
            resized = MatMul(shorter, columns)
            result = Clip(resized, zero, one)
        }}""")


def _margins(out: str, *, have: str, want: str) -> str:
    """Where a centre crop starts. ONNX rounds a half to even, as Python does."""
    return f"""
        {out}_spare = Sub({have}, {want})
        {out}_float = {_FLOAT}({out}_spare)
        {out}_margin = Mul({out}_float, half)
        {out}_whole = Round({out}_margin)
        {out} = Cast<to = {onnx.TensorProto.INT64}>({out}_whole)"""


def _weights(out: str, axis: int, interpolation: str) -> str:
    """(size, have): what each pixel of the crop takes from each given one. Shrinking widens the kernel."""
    scalars = "".join(
        f"""
        {out}_{name}_whole = Gather({name}, {out}_axis)
        {out}_{name} = {_FLOAT}({out}_{name}_whole)"""
        for name in ("have", "sides", "size", "crop")
    )
    near, far = _KERNELS[interpolation]
    return f"""
        {out}_axis = Constant<value_int = {axis}>()
        {scalars}
        {out}_scale = Div({out}_have, {out}_sides)
        {out}_stretch = Max({out}_scale, one)
        {out}_given = Range(half, {out}_have, one)
        {out}_cropped = Range(half, {out}_size, one)
        {out}_resized = Add({out}_cropped, {out}_crop)
        {out}_centres = Mul({out}_resized, {out}_scale)
        {out}_column = Unsqueeze({out}_centres, second_axis)
        {out}_offset = Sub({out}_given, {out}_column)
        {out}_pixels = Abs({out}_offset)
        {out}_reach = Div({out}_pixels, {out}_stretch)
        {out}_distance = Min({out}_reach, two)
        {_polynomial(f"{out}_near", near, f"{out}_distance")}
        {_polynomial(f"{out}_far", far, f"{out}_distance")}
        {out}_is_near = Less({out}_distance, one)
        {out}_kernel = Where({out}_is_near, {out}_near, {out}_far)
        {out}_total = ReduceSum({out}_kernel, second_axis)
        {out} = Div({out}_kernel, {out}_total)"""


def _polynomial(out: str, coefficients: Sequence[float], x: str) -> str:
    """By Horner's rule."""
    lines = [f"{out}_c{n} = Constant<value_float = {float(value)}>()" for n, value in enumerate(coefficients)]
    total = f"{out}_c0"
    for n in range(1, len(coefficients)):
        lines += [f"{out}_p{n} = Mul({total}, {x})", f"{out}_s{n} = Add({out}_p{n}, {out}_c{n})"]
        total = f"{out}_s{n}"
    return "\n".join([*lines, f"{out} = Identity({total})"])
