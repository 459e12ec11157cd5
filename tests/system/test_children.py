import subprocess

from aquaserve.system.children import start_child


def test_a_child_takes_no_flag_from_the_environment(tmp_path, monkeypatch):
    (tmp_path / "show.py").write_text("import os\ndef main(): print(*(k for k in os.environ if k[:9] == 'AQUASERVE'))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AQUASERVE_KV_BITS", "4")
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", "here")
    with start_child("show", [], stdout=subprocess.PIPE) as child:
        assert child.stdout.read() == b"AQUASERVE_CACHE_DIR\n"
