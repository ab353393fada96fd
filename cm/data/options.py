"""The flags that say what to train on."""

from dataclasses import dataclass

from cm import limits
from cm.flags import flag


@dataclass(frozen=True)
class Data:
    """Data"""

    data_dir: str = flag(
        "",
        "a folder, an archive or a data set's files, local or remote; empty: the teacher's own "
        "samples, or else the demo",
    )
    split: str = flag(
        "train",
        "the part to use, where the data has such parts",
        choices=("train", "val", "test", "all"),
        since=2,
    )
    class_cond: bool | None = flag(None, "condition on classes; default: if the data has any")
    labels: str = flag(
        "auto",
        "where classes come from: subfolders, or file names up to the first underscore",
        choices=("auto", "folders", "prefix"),
    )
    channels: int | None = flag(
        None, "1 for grey, 3 for colour; default: as the data", low=1, high=limits.CHANNELS
    )
    num_classes: int | None = flag(
        None, "rows of the label table; default: as the data", low=1, high=limits.CLASSES
    )
    random_flip: bool = flag(False, "mirror half of the images left to right")
    random_crop: bool = flag(False, "zoom in by up to 1.25 and crop at a random place")
    skip_unreadable: bool = flag(
        False, "warn of an unreadable image and go on, instead of stopping"
    )
    cache_encodings: bool = flag(
        True, "keep resized pictures, latents and text embeddings on disk", since=2
    )


@dataclass(frozen=True)
class Captioning:
    """Pictures with captions"""

    caption_column: str = flag("", "the captions' column; default: text or caption", since=2)
    image_column: str = flag("", "the pictures' column, in parquet or Arrow files", since=2)
    truncate_captions: bool = flag(
        False, "cut short those that the text encoder cannot read whole", since=2
    )
    max_train_samples: int | None = flag(None, "use only this many pictures", low=1, since=2)
    framing: str = flag(
        "centre",
        "where a picture of another shape is cropped, or that it is squashed",
        choices=("centre", "random", "squash"),
        since=2,
    )
    flip_p: float = flag(0.5, "the share that --random_flip mirrors", low=0, high=1, since=2)


@dataclass(frozen=True)
class Scans:
    """Images and masks"""

    data_name: str = flag("", "ISIC or BRATS; default: the layout is told by what is there")
    binary_masks: bool = flag(False, "merge all labels but the background into one")
    background: str = flag(
        "",
        "the masks' value or colour where there is no object; default: 0, or a white surround",
        since=2,
    )
    in_ch: int = flag(5, "the channels are read from the data", inert=True)
    version: str = flag("new", "--network medsegdiff chooses MedSegDiff's own network", inert=True)
    dpm_solver: bool = flag(False, "in sampling, --diffusion_steps counts the fast solver's steps")


@dataclass(frozen=True)
class MaskTraining:
    """Patches, augmentation and validation"""

    patches: bool | None = flag(
        None,
        "cut patches of --image_size, and shrink nothing; default: unless --image_size is given",
        since=2,
    )
    augment: bool | None = flag(
        None, "vary rotation, scale and intensity; default: on patches", since=2
    )
    ct_window: str = flag(
        "auto",
        "the values that span black to white, as -160,240; auto: for CT, by the labels; or none",
        since=2,
    )
    val_data_dir: str = flag(
        "", "held-out images and masks, scored every --eval_interval steps for best.pt", since=2
    )
