"""Image data sets, read as streams, and the matching of their labels to a classifier's classes.

- **Folders** are flat, with no labels, or have a folder for each class. A picture is known by its suffix or by its
  first bytes, and hidden files are passed over.
- **A CSV file** lists paths and labels, and a folder that holds `images.csv` stands for that file. Paths start from
  the file's folder, or from `images/` in it, and may lack their suffix. Two columns need no header. With more, head
  the labels `label`. The NIPS 2017 competition's columns `ImageId` and `TrueLabel` count their classes from 1.
- **Parquet** is a file or a folder of shards, with encoded pictures in a column `img` or `image`, and labels in
  `label`, `fine_label`, `class` or `target`.
- **MNIST and CIFAR** are read as their authors publish them, packed or unpacked.
- **Arrays** are in `.npz`, `.npy` or PyTorch files. Images are (N, C, H, W), (N, H, W, C) or (N, H, W), as integers
  up to 255 or floats in [0, 1]. Beside `images`, there may be `labels`, `ids` and the names of the `classes`.
- **A set to download** is `torchvision/NAME`, such as `torchvision/CIFAR10`, or the id of a hub set with Parquet
  files. A local file or folder of the same name comes first.

Of several splits, the test split is read, or the validation split if only that has labels. `train` reads the
training split. Add `#NAME` to choose a split or an array, as in `cifar-10-python.tar.gz#train` or `adv.npz#x_adv`.

A label that is a name is matched to any synonym of a class, whatever its case, underscores and hyphens. An integer,
or a folder named by one, is an index from 0. A WordNet id such as `n01440764` is ImageNet's class. A folder's place
in the alphabet is never taken for its index. A label that is blank, null or −1 means that the image has none.
"""
