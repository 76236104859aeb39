"""DICOM: series, outlines, segmentations and the archives that hold them."""
