"""From a spec to a model. No code from a model's file is run unless the user trusts it.

`specs` finds what a spec names and tells its format, and `loading` calls that format's reader. There is one file of
readers for each source of models. `classifier` holds the wrapper that puts a network behind its preprocessing,
`architectures/` the networks that we define ourselves, and `weights/` the bundled models.
"""
