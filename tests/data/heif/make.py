"""Writes the HEIC files beside it from computed ramps, so they hold nobody else's picture."""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag


def save(name, mode, pixels, **options):
    picture = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    picture.save(Path(__file__).with_name(f"{name}.heic"), quality=90, chroma=444, **options)


if __name__ == "__main__":
    down, across = np.mgrid[:32, :48]
    ramps = np.dstack([across * 5, down * 8, 255 - across * 5]).astype(np.uint8)
    deep = ramps.astype(np.uint16) * 257  # stored with 10 bits
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()

    save("turned", "RGB", np.rot90(ramps), exif=exif.tobytes(), icc_profile=srgb)
    save("alpha", "RGBA", np.dstack([ramps, ramps[..., 1]]))
    save("ten-bit", "RGB;16", deep)
    save("ten-bit-grey", "I;16", deep[..., 0])
    save("hdr", "RGB;16", deep, color_primaries=9, transfer_characteristics=16)  # BT.2020 and PQ
