"""`unperturb serve`."""

from unperturb.cli.terminal import note, note_hardware, result
from unperturb.deploy.options import KEY_VARIABLE, ServeConfig, read_api_key


def serve(*, config: ServeConfig | None = None) -> int:
    """Purify and classify uploaded pictures over HTTP.

    POST a picture as the form file `image` to /purify or /classify; /docs describes both, and /metrics is for
    Prometheus. If UNPERTURB_API_KEY is set, /purify, /classify and /metrics need it in the header X-API-Key.
    Ctrl-C or SIGTERM finishes the requests under way.
    """
    config = config or ServeConfig()
    config.check()
    from unperturb.deploy.serving.address import is_local, listen, reserved

    api_key = read_api_key()
    with reserved(config.host, config.port) as listener:
        try:
            from unperturb.deploy.serving.pipeline import Pipeline

            pipeline = Pipeline.load(config, note)
            from unperturb.deploy.serving.server import Server
        except KeyboardInterrupt:  # the usual message is about files
            return 130
        note_hardware({"the method": pipeline.preprocessor, "the model": pipeline.classifier})
        if pipeline.classifier is not None and not (pipeline.resizes or pipeline.screened):
            note("Hint: this classifier's input size is unknown, so /classify purifies pictures at their own.")
        if api_key is None and not is_local(listener):
            note(f"Warning: anyone who can reach this port can use it. Set {KEY_VARIABLE}.")
        server = Server(pipeline, config, api_key)
        with server.stopping_on_signals():
            url, method = listen(listener), pipeline.preprocessor
            caption = config.method_name if method is None else method.caption(config.method_name)
            note(f"Serving {caption}, with {'an' if api_key else 'no'} API key. See {url}/docs")
            result(url)
            server.serve(listener)
    return 0
