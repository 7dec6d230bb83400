"""`unperturb serve`."""

from unperturb.cli.options import PurifierOptions
from unperturb.cli.terminal import note, result
from unperturb.errors import UnperturbError
from unperturb.extras import require_extra


def serve(
    *,
    classifier: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    draws: int = 1,
    batch_size: int = 8,
    queue: int = 64,
    max_bytes: int = 20_000_000,
    max_pixels: int = 25_000_000,
    max_purified_pixels: int = 2_100_000,
    options: PurifierOptions | None = None,
) -> int:
    """Purify and classify uploaded pictures over HTTP.

    POST a picture as the form file `image` to /purify or /classify; /docs describes both. If UNPERTURB_API_KEY
    is set, they need it in the header X-API-Key. Ctrl-C or SIGTERM finishes the requests under way.

    Args:
        classifier: The bundled cifar10-wrn, a hub id such as timm/resnet50.a1_in1k, a folder from train, or
            any other that `evaluate --help` lists. Without one there is no /classify.
        host: The address to listen on. 0.0.0.0 is every interface.
        port: 0 takes any free one.
        draws: Purify and classify each picture this many times, and answer with the most frequent class.
        batch_size: The most pictures that go through the models together.
        queue: The most requests under way. Any more are answered 503.
        max_bytes: The largest request.
        max_pixels: The largest picture.
        max_purified_pixels: The largest picture that is purified at its own size, as by /purify.
    """
    require_extra("serve", "litserve", "python_multipart", feature="serve")
    from unperturb.serving.address import is_local, listen, reserved
    from unperturb.serving.settings import KEY_VARIABLE, Settings, read_api_key

    settings = Settings(
        draws=draws,
        batch_size=batch_size,
        queue=queue,
        max_bytes=max_bytes,
        max_pixels=max_pixels,
        max_purified_pixels=max_purified_pixels,
    )
    if draws > 1 and classifier is None:
        raise UnperturbError("--draws needs a --classifier to vote")
    options, api_key = options or PurifierOptions(), read_api_key()
    with reserved(host, port) as listener:
        try:
            purifier = options.load()
            from unperturb.loading.classifiers import load_classifier
            from unperturb.serving.models import Models
            from unperturb.serving.server import Server

            model = None if classifier is None else load_classifier(classifier, device=options.device)
        except KeyboardInterrupt:  # the usual message is about files
            return 130
        models = Models(purifier, model, note)
        if model is not None and models.resize is None:
            note("Hint: this classifier's input size is unknown, so /classify purifies pictures at their own.")
        if api_key is None and not is_local(listener):
            note(f"Warning: anyone who can reach this port can use it. Set {KEY_VARIABLE}.")
        server = Server(models, settings, api_key)
        with server.stopping_on_signals():
            url = listen(listener)
            note(f"Serving {options.describe(purifier)}, with {'an' if api_key else 'no'} API key. See {url}/docs")
            result(url)
            server.serve(listener)
    return 0
