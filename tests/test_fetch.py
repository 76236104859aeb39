"""The selection against the real index, which is offline, and all the rest on a stand-in for the download."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import rsa
from rsa.data.cohort import open_cohort
from rsa.data.scanner import write_series, write_structures
from rsa.data.vs_seg import cohorts_of, patient_number
from rsa.verbs.fetch import idc_client, wanted_series


def test_the_index_gives_the_official_split_and_only_what_is_needed():
    index = idc_client().index
    wanted = wanted_series(index)
    rows = index[index.SeriesInstanceUID.isin([series.uid for series in wanted])]
    assert Counter(rows.Modality) == {"MR": 484, "RTSTRUCT": 484} and rows.PatientID.nunique() == 242
    scans = rows[rows.Modality == "MR"]
    cohorts = Counter(
        cohorts_of(patient_number(row.PatientID))[row.SeriesDescription[:3]] for row in scans.itertuples()
    )
    sizes = {"source": 176, "target": 176, "source-validation": 20, "target-validation": 20}
    assert cohorts == sizes | {"source-test": 46, "test": 46}


class StandIn:
    """Serves a few tiny patients as the real client would, and like it says nothing when a download fails."""

    def __init__(self, bucket):
        self.bucket, self.asked, self.failing, rows = bucket, [], set(), []
        for number in (1, 182, 202):
            for value, description in enumerate(("t1_fl3d_tra", "t2_ci3d_tra_gad"), 1):
                case, mask = f"VS-SEG-{number:03}", np.zeros((16, 16, 3), np.uint8)
                mask[4:8, 4 : 8 + value, 1] = 1
                label, uid = rsa.Scan(case, mask, np.eye(4)), f"1.{number}.{value}"
                write_series(rsa.Scan(case, value * mask, np.eye(4)), bucket / uid, description)
                decoy = rsa.Scan(case, np.roll(mask, 3, 0), np.eye(4))
                write_structures({"*Skull": decoy, "Vol2016": decoy, "AN": label}, bucket / f"{uid}.1", description)
                for name, modality in ((uid, "MR"), (f"{uid}.1", "RTSTRUCT"), (f"{uid}.2", "RTDOSE")):
                    sizes = [path.stat().st_size for path in bucket.glob(f"{name}/*")]
                    rows.append((case, name, modality, len(sizes), sum(sizes) / 1e6))
        columns = ["PatientID", "SeriesInstanceUID", "Modality", "instanceCount", "series_size_MB"]
        self.index = pd.DataFrame(rows, columns=columns).assign(
            collection_id="vestibular_schwannoma_seg", license_short_name="CC BY 4.0"
        )

    def download_from_selection(self, downloadDir, seriesInstanceUID, dirTemplate):
        assert dirTemplate == "%SeriesInstanceUID"
        self.asked.append(seriesInstanceUID)
        for uid in seriesInstanceUID:
            folder = shutil.copytree(self.bucket / uid, Path(downloadDir, uid))
            if uid in self.failing:
                max(folder.iterdir()).write_bytes(b"cut short")


def test_fetch_states_its_terms_resumes_and_makes_a_study(tmp_path, monkeypatch, refusal, capsys):
    client = StandIn(tmp_path / "bucket")
    monkeypatch.setattr("rsa.verbs.fetch.idc_client", lambda: client)
    client.failing = {"1.182.2"}
    assert "1 series did not arrive whole" in refusal("fetch", "vs-seg", "--out", tmp_path / "study")
    client.failing = set()
    for _ in range(2):
        study = rsa.fetch("vs-seg", tmp_path / "study")
    assert [len(uids) for uids in client.asked] == [12, 1]
    assert "Licence: CC BY 4.0" in capsys.readouterr().err
    for name, case, value in (("source", 1, 1), ("target", 1, 2), ("target-validation", 182, 2), ("test", 202, 2)):
        images, labels = (open_cohort(study / name, part) for part in ("images", "labels"))
        assert list(images) == [case := f"VS-SEG-{case:03}"]
        assert np.array_equal(images[case].voxels, value * labels[case].voxels)


def test_fetch_names_what_it_lacks(tmp_path, monkeypatch, refusal):
    assert "vs-seg" in refusal("fetch", "brats", "--out", tmp_path)
    monkeypatch.setitem(sys.modules, "idc_index.index", None)
    assert "[fetch]" in refusal("fetch", "vs-seg", "--out", tmp_path)
