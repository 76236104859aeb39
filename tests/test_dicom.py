"""DICOM as it comes from scanners and archives, against SimpleITK and closed forms."""

import json
import logging
import shutil
import warnings
from dataclasses import replace

import gdcm
import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_inputs import OBLIQUE, SAGITTAL, cubic_mm, edit, enhanced, only, small
from pydicom.uid import ImplicitVRLittleEndian

import rsa
from rsa.data.cohort import open_cohort
from rsa.data.dicom.structures import Patch, Structure, fill
from rsa.data.labels import tumour
from rsa.data.scanner import write_series, write_structures
from rsa.data.scans import reoriented
from rsa.data.volumes import read_scan, same
from rsa.data.vs_seg import tumour_name
from rsa.verbs import cli


def by_simpleitk(folder, tmp_path):
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(folder)))
    sitk.WriteImage(reader.Execute(), tmp_path / "itk.nii")
    return read_scan(tmp_path / "itk.nii", "itk")


@pytest.mark.parametrize("affine", [OBLIQUE, SAGITTAL, OBLIQUE @ np.diag([1, 1, -1, 1])])
@pytest.mark.parametrize(
    "fields", [{}, {"RescaleSlope": 2.5, "RescaleIntercept": -10}, {"PhotometricInterpretation": "MONOCHROME1"}]
)
def test_a_series_is_what_simpleitk_reads(tmp_path, affine, fields):
    write_series(small(affine=affine)[0], tmp_path / "in", **fields)
    assert same(only(open_cohort(tmp_path / "in")), by_simpleitk(tmp_path / "in", tmp_path))


def test_names_depth_copies_and_strays_change_nothing(tmp_path):
    scan, _ = small()
    for path, name in zip(write_series(scan, tmp_path), ("z", "a/b/c/IM 1", "é.IMA", "a/9", "a/10", "m"), strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(tmp_path / name)
    shutil.copy(tmp_path / "z", tmp_path / "z copy")
    write_series(small(affine=SAGITTAL)[0], tmp_path, "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(small(seed=1)[0], tmp_path, "planning", Modality="CT")
    for stray in ("README.txt", "._z.dcm", "viewer.exe", "contours.json"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert same(open_cohort(tmp_path)["ana"], scan)


def as_lossless_jpeg(path):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write() and pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed


def test_a_jpeg_that_misstates_its_size_is_named_and_crashes_no_decoder(tmp_path, refusal):
    path = write_series(small()[0], tmp_path / "in")[-1]
    as_lossless_jpeg(path)
    content = bytearray(path.read_bytes())
    content[content.index(b"\xff\xc3") + 6] ^= 32
    path.write_bytes(content)
    assert path.name in refusal("convert", tmp_path / "in", "--out", tmp_path / "out")


def test_lossless_jpeg_and_files_without_a_preamble_are_read(tmp_path):
    scan, _ = small()
    first, second, *_ = write_series(scan, tmp_path)
    as_lossless_jpeg(first)
    bare = pydicom.Dataset(pydicom.dcmread(second))
    second.unlink()
    bare.save_as(tmp_path / "bare", implicit_vr=ImplicitVRLittleEndian.is_implicit_VR, little_endian=True)
    assert same(open_cohort(tmp_path)["ana"], scan)


def test_an_enhanced_file_is_a_series(tmp_path):
    enhanced(small()[0], tmp_path)
    assert same(open_cohort(tmp_path / "whole.dcm")["ana"], small()[0])


FAULTS = {
    "missing slice": (lambda p: p[2].unlink(), "missing slice"),
    "cut pixels": (lambda p: p[2].write_bytes(p[2].read_bytes()[:-500]), "t2-002.dcm"),
    "cut header": (lambda p: p[5].write_bytes(p[5].read_bytes()[:400]), "t2-005.dcm"),
    "empty": (lambda p: p[0].write_bytes(b""), "t2-000.dcm"),
    "huge": (lambda p: edit(p[1], Rows=60000, Columns=60000), "the limit is"),
    "endless": (lambda p: edit(p[1], NumberOfFrames=10**9), "t2-001.dcm"),
    "no position": (lambda p: edit(p[1], ImagePositionPatient=None), "t2-001.dcm"),
    "two echoes": (lambda p: edit(shutil.copy(p[1], p[1].with_name("e2")), PixelData=bytes(2400)), "one position"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_series_is_named(bundle, tmp_path, refusal, fault):
    spoil, expected = FAULTS[fault]
    spoil(write_series(small()[0], tmp_path / "in"))
    assert expected in refusal("segment", bundle.folder, tmp_path / "in", "--out", tmp_path / "masks")
    assert expected in refusal("convert", tmp_path / "in", "--out", tmp_path / "cohort")
    assert not list(tmp_path.glob("masks/*"))


def test_one_of_several_series_is_picked_by_name_or_number_and_each_study_is_a_case(tmp_path):
    (t1, _), (t2, _) = small(), small(seed=1)
    write_series(t1, tmp_path, "T1 Jane Doe", SeriesNumber=2)
    write_series(t2, tmp_path, "t2_ciss_gad", SeriesNumber=3)
    with pytest.raises(rsa.RSAError, match=r"series 2 \(t1, 6 images\), series 3 \(t2 ciss gad, 6 images\)"):
        open_cohort(tmp_path)
    assert same(only(open_cohort(tmp_path, sequence="CISS")), t2) and same(only(open_cohort(tmp_path, sequence=2)), t1)
    with pytest.raises(rsa.RSAError, match="flair"):
        open_cohort(tmp_path, sequence="flair")
    write_series(t2, tmp_path, "t2 a year on", StudyInstanceUID="1.2.3")
    assert [case[:10] for case in open_cohort(tmp_path, sequence="t2")] == ["ana_study-"] * 2


@pytest.mark.parametrize("affine", [OBLIQUE, SAGITTAL, OBLIQUE @ np.diag([1, 1, -1, 1])])
def test_outlines_with_holes_and_islands_on_oblique_planes_come_back_exactly(tmp_path, affine):
    scan, label = small(affine=affine)
    write_series(scan, tmp_path / "in")
    write_structures({"GTV": label}, tmp_path / "in")
    cohort = rsa.convert(tmp_path / "in", tmp_path / "out")
    assert np.array_equal(tumour(open_cohort(cohort, "labels")["ana"]), tumour(label))
    assert rsa.evaluate(label, tmp_path / "in").patient.dice == 100


@pytest.mark.parametrize("seed", range(4))
def test_a_ball_outlined_on_other_planes_keeps_its_volume_and_centre(seed):
    random, grid = np.random.default_rng(seed), rsa.Scan("a", np.zeros((70, 50, 20)), OBLIQUE)
    turn, angles = nib.eulerangles.euler2mat(*random.uniform(-1, 1, 3)), np.linspace(0, 2 * np.pi, 80)
    centre = nib.affines.apply_affine(OBLIQUE, [35, 25, 10]) + random.random(3)
    rings = [
        np.column_stack([np.sqrt(144 - z**2) * np.cos(angles), np.sqrt(144 - z**2) * np.sin(angles), z + 0 * angles])
        for z in np.arange(-11.25, 12, 1.5)
    ]
    mask = replace(grid, voxels=fill(Structure("ball", [Patch(ring @ turn + centre) for ring in rings]), grid))
    assert cubic_mm(mask) == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.02)
    assert nib.affines.apply_affine(OBLIQUE, np.argwhere(mask.voxels).mean(0)) == pytest.approx(centre, abs=0.2)


def test_a_border_through_pixel_centres_counts_once():
    square = np.array([[2.0, 2, 0], [12, 2, 0], [12, 7, 0], [2, 7, 0]])
    assert fill(Structure("square", [Patch(square)]), rsa.Scan("a", np.zeros((20, 20, 1)), np.eye(4))).sum() == 50


@pytest.mark.parametrize(
    ("names", "case", "expected"),
    [
        *(
            (["*Skull", "Cochlea", "Vol 2y", "6m", "T1+ 13", name], "VS-SEG-002", name)
            for name in ("TV", "an", "Rt AN")
        ),
        *((["Test", "Modiolus", name], "vs_gk_8", name) for name in ("tumour", "TvT1", "Men")),
        (["Men", "AN"], "VS-SEG-174", "AN"),
        (["TV", "AN"], "VS-SEG-003", None),
        (["Vol2016"], "VS-SEG-003", None),
        (["TV", "Cochlea"], "renamed", "TV"),
        (["AN", "GTV"], "elsewhere", None),
        (["GTV", "Brainstem"], "elsewhere", None),
        (["BODY"], "elsewhere", None),
    ],
)
def test_the_tumour_is_told_from_its_decoys_or_not_guessed(names, case, expected):
    assert tumour_name(names, case) == expected


def test_convert_goes_on_past_bad_patients_and_lists_them(tmp_path, capsys):
    for case in ("a gap", "b cut", "c fine", "d unlabelled", "e unclear"):
        scan, label = small(case)
        paths = write_series(scan, tmp_path / "in" / case)
        if case != "d unlabelled":
            margin = {"PTV": replace(label, voxels=np.roll(label.voxels, 1, 0))} if "unclear" in case else {}
            outlines = write_structures({"GTV": label, **margin}, paths[0].parent)
        if case == "a gap":
            paths[3].unlink()
        if case == "b cut":
            outlines.write_bytes(outlines.read_bytes()[:-2000])
    assert cli.main(["convert", str(tmp_path / "in"), "--out", str(tmp_path / "out")]) == 1
    log = capsys.readouterr().err
    assert all(text in log for text in ("skipped a gap", "skipped b cut", "'GTV', 'PTV'", "skipped 3 of 5"))
    assert list(open_cohort(tmp_path / "out")) == ["c fine", "d unlabelled"]
    assert list(open_cohort(tmp_path / "out", "labels")) == ["c fine"]


def test_convert_takes_the_outlined_series_joins_rois_and_replaces_only_on_request(tmp_path, refusal):
    scan, label = small()
    other = replace(label, voxels=np.roll(label.voxels, 1, 2))
    write_series(scan, tmp_path / "in")
    write_series(small(seed=1)[0], tmp_path / "in", "t1")
    write_structures({"GTV": label, "Other": other}, tmp_path / "in")
    for _ in range(2):
        cohort = rsa.convert(tmp_path / "in", tmp_path / "out", roi="gtv")
    assert same(open_cohort(cohort)["ana"], scan)
    assert "none is called ctv" in refusal("convert", tmp_path / "in", "--out", cohort, "--roi", "CTV")
    assert "--overwrite" in refusal("convert", tmp_path / "in", "--out", cohort, "--roi", "GTV", "Other")
    rsa.convert(tmp_path / "in", cohort, roi=["GTV", "Other"], overwrite=True)
    assert np.array_equal(open_cohort(cohort, "labels")["ana"].voxels, label.voxels | other.voxels)


def test_a_patient_id_cannot_lead_out_of_the_folder_or_merge_two_patients(tmp_path):
    for number, patient in enumerate(["../../out", "..\\..\\out", "a/b", "a:b", "", ".hidden"]):
        write_series(small(str(number))[0], tmp_path / "in" / str(number), PatientID=patient)
    rsa.convert(tmp_path / "in", tmp_path / "deep" / "er" / "cohort")
    written = list(tmp_path.rglob("*.nii.gz"))
    assert len(written) == 6 and {path.parent for path in written} == {tmp_path / "deep/er/cohort/images"}


def test_no_header_text_reaches_a_log_a_report_or_a_bundle(study, plus_bundle, tmp_path, capfd, caplog):
    private = {"PatientName": "Quixote^Jane", "PatientBirthDate": "19570412", "InstitutionName": "Quixote Clinic"}
    with warnings.catch_warnings(action="ignore"):  # values that pydicom complains of, quoting them
        for scan in open_cohort(study / "target").values():
            write_series(scan, tmp_path / "in" / scan.case, SeriesDescription="Quixote " * 20, **private)
        write_series(small("broken")[0], tmp_path / "bad", StudyInstanceUID="Quixote", SamplesPerPixel=3, **private)
    capfd.readouterr(), caplog.clear(), caplog.set_level(logging.DEBUG, "pydicom")
    out = tmp_path / "out"
    with warnings.catch_warnings(record=True, action="always") as caught:
        for status, *command in (
            (0, "check", tmp_path / "in", "--out", out / "sheet.png"),
            (0, "convert", tmp_path / "in", "--out", out / "cohort"),
            (1, "convert", tmp_path / "bad", "--out", out / "cohort"),
            (0, "adapt", plus_bundle.folder, tmp_path / "in", "--out", out / "adapted"),
            (0, "segment", out / "adapted", tmp_path / "in", "--out", out / "masks"),
        ):
            assert cli.main(list(map(str, command))) == status
    texts = [str([capfd.readouterr(), caplog.text, [str(one.message) for one in caught]]).encode()]
    texts += [nib.openers.Opener(path).read() for path in out.rglob("*") if path.is_file()]
    assert len(texts) > 15 and not any(b"Quixote" in text or b"19570412" in text for text in texts)


@pytest.mark.parametrize("multiframe", [False, True])
def test_dicom_gives_the_mask_that_nifti_gives_and_its_seg_reads_back(study, bundle, tmp_path, multiframe):
    scan = open_cohort(study / "source")["source-00"]
    (folder := tmp_path / "in").mkdir()
    headers = [enhanced(scan, folder)] if multiframe else list(map(pydicom.dcmread, write_series(scan, folder)))
    expected = only(rsa.segment(bundle, scan))
    mask = only(rsa.segment(bundle, folder, tmp_path / "masks", dicom_seg=True))
    assert expected.voxels.any() and np.array_equal(reoriented(mask), reoriented(expected))
    seg, uids = hd.seg.segread(tmp_path / "masks/dicom-seg/source-00.dcm"), [one.SOPInstanceUID for one in headers]
    if multiframe:
        frames = seg.get_pixels_by_source_frame(uids[0], range(1, 29), assert_missing_frames_are_empty=True)
        frames = np.roll(frames, 2, axis=0)
    else:
        frames = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    assert np.array_equal(frames[..., 0].T, expected.voxels)
    assert (seg.PatientID, seg.FrameOfReferenceUID) == ("source-00", headers[0].FrameOfReferenceUID)


def test_an_empty_mask_has_a_seg_and_a_seg_goes_with_the_mask_that_it_shows(study, bundle, tmp_path, refusal):
    scan = open_cohort(study / "source")["source-00"]
    write_series(replace(scan, voxels=0 * scan.voxels), tmp_path / "in")
    assert not only(rsa.segment(bundle, tmp_path / "in", tmp_path / "masks", dicom_seg=True)).voxels.any()
    assert not hd.seg.segread(path := tmp_path / "masks/dicom-seg/source-00.dcm").pixel_array.any()
    rsa.segment(bundle, tmp_path / "in", tmp_path / "masks")
    assert path.exists()
    rsa.segment(bundle, scan, tmp_path / "masks", overwrite=True)
    assert not path.exists()
    assert "needs DICOM" in refusal("segment", bundle.folder, study / "test", "--out", tmp_path, "--dicom-seg")


def test_the_collections_first_patient_converts_with_no_options(real_dicom, tmp_path):
    cohort = rsa.convert(real_dicom / "vs-seg-001-t1", tmp_path / "out")
    label = open_cohort(cohort, "labels")["VS-SEG-001"]
    centre = nib.affines.apply_affine(label.affine, np.argwhere(label.voxels).mean(0)) * [-1, -1, 1]
    assert cubic_mm(label) == pytest.approx(3439, rel=0.02) and np.linalg.norm(centre - [21.8, -7.18, -45.25]) < 0.5
    assert same(only(open_cohort(cohort)), by_simpleitk(real_dicom / "vs-seg-001-t1/VS-SEG-001/t1", tmp_path))


def test_contours_json_as_windows_saves_it_gives_the_same_label(real_dicom, tmp_path):
    path = next(shutil.copytree(real_dicom / "vs-seg-001-t1", tmp_path / "in").rglob("contours.json"))
    path.write_text(json.dumps(json.loads(path.read_text())[::-1], indent=1), "utf-8-sig", newline="\r\n")
    assert same(*(only(open_cohort(one, "labels")) for one in (tmp_path / "in", real_dicom / "vs-seg-001-t1")))


@pytest.mark.parametrize(("roi", "cm3"), [("GTV_Mass", 364.8), ("GTV_Edema", 579.3)])
def test_a_clinical_structure_set_converts(real_dicom, tmp_path, refusal, roi, cm3):
    folder = real_dicom / "sarcoma-t2-rtstruct"
    assert roi in refusal("convert", folder, "--out", tmp_path / "out")
    cohort = rsa.convert(folder, tmp_path / "out", roi=roi)
    assert cubic_mm(only(open_cohort(cohort, "labels"))) == pytest.approx(1000 * cm3, rel=0.02)
    assert same(only(open_cohort(cohort)), by_simpleitk(folder / "STS_001/image", tmp_path))


def test_segment_does_the_other_patients_and_lists_each_fault(study, bundle, tmp_path, capsys):
    scan = open_cohort(study / "source")["source-00"]
    fields = {"anonymised": {"PatientBirthDate": "***"}, "nameless": {"StudyInstanceUID": ""}}
    with warnings.catch_warnings(action="ignore"):
        for case in ("ambiguous", "anonymised", "cut", "nameless"):
            paths = write_series(replace(scan, case=case), tmp_path / "in" / case, **fields.get(case, {}))
            if case == "cut":
                paths[-1].write_bytes(paths[-1].read_bytes()[:300])
    write_series(replace(scan, case="ambiguous", voxels=scan.voxels // 2), tmp_path / "in" / "ambiguous", "t1")
    out = tmp_path / "masks"
    assert cli.main(["segment", str(bundle.folder), str(tmp_path / "in"), "--out", str(out), "--dicom-seg"]) == 1
    log = capsys.readouterr().err
    assert all(cause in log for cause in ("--sequence", "t2-027.dcm", "StudyInstanceUID"))
    assert sorted(path.name for path in out.glob("*.nii.gz")) == ["anonymised.nii.gz", "nameless.nii.gz"]
    assert [path.name for path in out.glob("dicom-seg/*")] == ["anonymised.dcm"]
