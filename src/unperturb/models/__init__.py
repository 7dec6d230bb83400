"""From a spec to a model. No code from a model's file is run unless the user trusts it.

A spec may be followed by options that say what its file cannot, as in `model.onnx,size=224,mean=imagenet`.

- **`size`** is a side, or a height and width such as `224x320`. Images are resized and cropped at the centre to
  fill a square, and stretched to fill another shape.
- **`mean` and `std`** are one number, a list such as `[0.5,0.5,0.5]`, or `imagenet`, `cifar10` or `cifar100`. The
  network gets `(pixels - mean) / std` for pixels in [0, 1], so one that expects 0 to 255 needs `std=1/255`.
- **`channels=bgr`** is for a model that takes blue first. A list of means then starts with blue's too.

Each source of models has rules of its own.

- **timm, transformers and torchvision** models are resized, cropped and normalised as their configs say. That is
  done in torch, so that gradients pass, and it differs from the library only by not rounding to 8 bits.
- **A state dict** needs `arch=NAME`, which is looked up in torchvision and then in timm, unless you write
  `arch=timm/NAME`. It gets the preprocessing of that library's default weights. Without `arch`, it must be a CIFAR
  ResNet of akamaster/pytorch_resnet_cifar10, or a classifier from the papers.
- **An ONNX file** gets pixels in [0, 1] by default, or bytes if it takes those. It is converted to torch for its
  gradients, and compared with ONNX Runtime. If the two disagree, it gets only attacks without gradients. A
  quantised graph gives the answers, and is attacked through a float twin with the same weights.
- **TorchScript and `.pt2` files** get pixels in [0, 1] by default too. Save them in evaluation mode.
- **CLIP** is `open_clip/NAME` with OpenAI's weights, `open_clip/NAME.WEIGHTS`, or a hub id or folder. It takes
  `classes` and `templates`, and a class's embedding is the mean over the templates.
- **A vision-language model** from transformers takes `prompt`, `max_tokens`, and `tiles=false`, which is far
  cheaper and changes the answers. It is refused unless a trial image gives the logits of its own `generate`.
- **Your own module or function** must take images in [0, 1], and resize and normalise them itself. It may return
  logits or probabilities, alone or in a dict or a tuple, and may name its classes in an attribute `labels`.
- **A diffusers denoiser** is a `UNet2DModel` on pixels, whose `scheduler_config.json` says how it was trained.
  Latent, conditional, flow-matching and consistency models are refused.

A bundled model's plain name means its latest version, and `NAME@N` never changes. A hub id takes its latest commit,
or comes from the cache if the hub does not answer within three seconds.
"""
