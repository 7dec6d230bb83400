"""A purifier, or a defended model, as one ONNX file.

The input `images` is (batch, channels, height, width) in [0, 1], and other values make ONNX Runtime fail. With
`--noise-input`, the input `noise` is standard normal, of shape (batch, draws, channels, height, width) at the size
that is purified. Its draws are in the order of their use, so a gate's faint noise comes first. Our operators are
standard ones at opset 18, and the weights may take up to 2 GB.

The batch size is always free. The height and width are fixed by `--size`, which FreqPure and MANI need, or by a
denoiser of fixed size. Above 384 pixels torch works in tiles, and a graph of free size does not, so their results
differ slightly. Every step is in the graph, so a method of a hundred calls takes minutes to export.

A classifier that is an ONNX file keeps its operators and weights, under names that start with `model/`. If it ends
in a softmax or a sigmoid, the output `logits` holds probabilities too. The file gives no gradients.

ONNX Runtime has one seed of 32 bits for each process, so workers that fork after a session was opened draw the same
noise. OpenVINO refuses the `Dropout` that keeps sessions apart, and so needs `--noise-input`.
"""
