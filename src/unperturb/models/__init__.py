"""The networks, the formats that they load from, and the bundled weights."""
