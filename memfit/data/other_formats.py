"""Names what lies in a folder in which a task's readers found nothing."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from memfit.data.images import files_under

_MOST_FILES = 2000
_AS_COCO = "Export them as COCO."
_AS_NIFTI = "Convert them to NIfTI, for conf=seg_volumes."
_BURN = "Burn them into masks, as gdal_rasterize does."
_BY_SUFFIX = {
    (".nii", ".nii.gz"): ("NIfTI volumes", "They are for conf=seg_volumes."),
    (".nrrd", ".nhdr"): ("NRRD volumes", _AS_NIFTI),
    (".mha", ".mhd"): ("MetaImage volumes", _AS_NIFTI),
    (".dcm",): ("DICOM files", _AS_NIFTI),
    (".geojson",): ("GeoJSON outlines", _BURN),
    (".shp", ".gpkg"): ("shapefiles or GeoPackages", _BURN),
    (".slp",): ("a SLEAP project", "It is for conf=pose_single and its kin."),
    (".npy", ".npz"): ("NumPy arrays", "Save them as PNG or TIFF."),
    (".mat",): ("MATLAB files", "Save their arrays as PNG or TIFF."),
    (".h5", ".hdf5"): ("HDF5 files", "Save their arrays as PNG or TIFF."),
    (".tfrecord", ".parquet"): ("TFRecord or Parquet tables", "Save their images as files."),
    (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar"): ("an archive", "Unpack it."),
}
_BY_CONTENT = {
    b"<PcGts": ("PAGE XML", "It is for conf=seg_pages."),
    b"<alto": ("ALTO XML", "It is for conf=seg_pages."),
    b"<bndbox": ("Pascal VOC boxes", "Boxes have neither outlines nor points. Label those."),
    b"<pt>": ("the XML of MIT's LabelMe", _AS_COCO),
    b"<annotations": ("CVAT XML", "For masks, use conf=seg_folder. For points, export COCO."),
    b'"shapes"': ("LabelMe JSON", "For masks, use conf=seg_folder. For points, convert to COCO."),
    b'"shape_attributes"': ("VGG Image Annotator JSON", _AS_COCO),
    b'"from_name"': ("Label Studio JSON", _AS_COCO),
    b'"classTitle"': ("Supervisely JSON", _AS_COCO),
    b'"segments_info"': ("COCO's panoptic labels", "Use its instance annotations."),
    b"bodyparts": ("a DeepLabCut project", "It is for conf=pose_single and its kin."),
    b"kpt_shape": ("YOLO keypoints", _AS_COCO),
}
_TEXTS = (".json", ".xml", ".yaml", ".csv")


def other_format(root: Path) -> str:
    """Return sentences for a message, with a space in front, or nothing if no format is known."""
    for file in islice(files_under(root) if root.is_dir() else [root], _MOST_FILES):
        name, start = file.name.lower(), b""
        if name.endswith(_TEXTS):
            with suppress(OSError), file.open("rb") as opened:
                start = opened.read(1 << 16)
        kinds = [kind for suffixes, kind in _BY_SUFFIX.items() if name.endswith(suffixes)]
        kinds += [kind for mark, kind in _BY_CONTENT.items() if mark in start]
        if kinds:
            return f" It holds {kinds[0][0]}, such as {file.name}. {kinds[0][1]}"
    return ""
