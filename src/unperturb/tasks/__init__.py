"""What a model's output means, and so what counts as fooling it.

The task is guessed from the model and its output. A bare tensor of embeddings, of multi-label logits or of maps
could be something else, so name the task yourself for such a model. Only `classify`, `binary` and `labels` use the
data's labels. The other tasks compare with the model's own answer on the clean image.

- **`classify`** has a logit or a probability for each class, and the right class must have the largest.
- **`binary`** has one logit, whose sign must be right.
- **`multilabel`** has a logit for each label, and exactly the same labels must be positive.
- **`embed`** has a vector, whose cosine with the clean one must be at least `--min-cosine`. Without that option,
  the nearest of the run's clean embeddings must be its own, which flatters a model on few images.
- **`detect`** has boxes. Each clean box with a confidence of 0.7 must still be found in its class, at an IoU and
  a confidence of 0.5. An image with no such box is right unless one appears with a confidence above 0.9. The
  outputs of DETR and its variants, torchvision's detectors and YOLO from v5 on are read. From Ultralytics, pass
  `YOLO(...).model` or an ONNX file. Wrap any other detector in a function that returns torchvision's list.
- **`segment`** has logits for each pixel, and the figure is the share of pixels that keep their class. The
  background counts like any class, so an attack that erases a small object lowers the figure only a little.
- **`generate`** asks a vision-language model `--prompt` about each image, and its greedy text must stay the same.
  Choose a prompt with a short answer, because any noise rewords a long one. An attack's `target` may be a text.
- **`labels`** has only a whole number or a string for each image, as a service gives. Strings are compared with
  the data's labels only if the function's attribute `labels` lists them.

AutoAttack and `certify` need one class for each image.
"""
