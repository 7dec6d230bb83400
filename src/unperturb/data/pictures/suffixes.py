"""Which file names stand for pictures, and which of those cannot be read."""

from PIL import Image

# Pillow knows more, but some of those start other programs (EPS) or are not pictures (HDF5).
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "TGA", "QOI")
SUFFIXES = {
    *(suffix for suffix, name in Image.registered_extensions().items() if name in (*PILLOW_FORMATS, "MPO")),
    *(".heic", ".heif", ".hif"),
}
RAW_SUFFIXES = {
    *(".3fr", ".ari", ".arq", ".arw", ".bay", ".cr2", ".cr3", ".crw", ".dcr", ".dcs", ".dng", ".erf", ".fff"),
    *(".gpr", ".iiq", ".k25", ".kdc", ".mdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef"),
    *(".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
}
# These are reported, where other files are passed over as strays.
UNSUPPORTED_SUFFIXES = {*RAW_SUFFIXES, ".jxl", ".psd"}


def why_skipped(suffix: str) -> str:
    kind = "raw camera files" if suffix.lower() in RAW_SUFFIXES else f"{suffix.lower()} files"
    return f"it is skipped, because {kind} cannot be read; convert it to PNG or JPEG first"
