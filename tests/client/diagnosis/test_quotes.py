"""A source line is quoted only if it is the one that ran."""

import os
import shutil

import pytest

from fake_driver.fixtures import compiler
from fake_driver.paths import IMAGES, LINKED
from support import hostcall_command, plainly, under_run

SECRET = "KEY = 'hunter2'\n" * 50
FAILING = "start(); launch(kernels()[0], 'stray'); wait()  # as it ran"


def all_said(name, folder):
    hostcall_command("export", name, "--format=html", "-o", folder / "page.html")
    shown = (hostcall_command("why", name, *flags).stdout.decode() for flags in ([], ["--json"]))
    return [*shown, (folder / "page.html").read_text()]


@pytest.mark.parametrize("how", ["edited", "replaced by an older file"])
def test_a_file_that_has_changed_since_the_run(fake, fake_libraries, tmp_path, how):
    (older := tmp_path / "older.py").write_text(SECRET)
    script = tmp_path / "train.py"
    _, _, name = under_run(*fake(FAILING, script))
    assert all("as it ran" in text for text in all_said(name, tmp_path))
    script.write_text(SECRET) if how == "edited" else older.rename(script)
    assert not any("hunter2" in text for text in all_said(name, tmp_path))


@pytest.mark.parametrize("how", ["moved", "linked"])
def test_an_older_folder_that_has_taken_its_place(fake, fake_libraries, tmp_path, how):
    for folder in ("older", "ran"):
        (tmp_path / folder).mkdir()
    (tmp_path / "older/train.py").write_text(SECRET)
    place = tmp_path / "current"
    put = {"moved": lambda folder: folder.rename(place), "linked": place.symlink_to}[how]
    put(tmp_path / "ran")
    _, _, name = under_run(*fake(FAILING, place / "train.py"))
    assert all("as it ran" in text for text in all_said(name, tmp_path))
    place.rename(tmp_path / "away")
    put(tmp_path / "older")
    assert not any("hunter2" in text for text in all_said(name, tmp_path))


def test_a_file_that_changes_while_the_program_runs(fake, fake_libraries, tmp_path):
    code = f"import time; time.sleep(0.05); open(__file__, 'w').write({SECRET!r})\n{FAILING}"
    _, err, name = under_run(*fake(code, tmp_path / "train.py"), flags=["--check"], status=1)
    assert "train.py:3" in err
    assert not any("hunter2" in text for text in (err, *all_said(name, tmp_path)))


def test_files_that_have_changed_since_the_build(fake, fake_folder, tmp_path):
    """The fake driver's asserts are in kernels.cu, which its images name too."""
    source, kernels = tmp_path / "main.cpp", tmp_path / "kernels.cu"
    shutil.copy(LINKED, source)
    kernels.write_text("// the kernel's line\n" * 50)
    shutil.copy(IMAGES / "nvcc13.cubin", tmp_path / "image")
    plainly(*compiler(), source, fake_folder / "libcuda.so.1", "-o", tmp_path / "program")

    def run():
        return under_run("./program", "image", "assert no", cwd=tmp_path, status=7)[1]

    err = run()
    assert "return cuLaunchKernelEx(" in err and "the kernel's line" in err
    for file in (source, kernels):
        file.write_text(SECRET)
    err = run()
    assert "main.cpp:" in err and "kernels.cu:7" in err and "hunter2" not in err


@pytest.mark.parametrize("loaded", ["kernels()[0]", "library_kernel()"])
def test_a_relative_name_in_code_that_was_built_elsewhere(fake, tmp_path, loaded):
    (tmp_path / "kernels.cu").write_text(SECRET)
    os.utime(tmp_path / "kernels.cu", (0, 0))
    _, err, name = under_run(*fake(f"start(); launch({loaded}, 'assert no'); wait()"), cwd=tmp_path)
    later = hostcall_command("why", name, cwd=tmp_path).stdout.decode()
    assert "kernels.cu:7" in later and "hunter2" not in err + later


@pytest.mark.filterwarnings("ignore::hostcall.HostcallWarning")
@pytest.mark.parametrize("is_its_text", [True, False])
def test_source_that_is_compiled_under_the_name_of_a_file(job, client, tmp_path, is_its_text):
    source = '#include <hostcall.cuh>\n__global__ void k() { HC_CHECK(false, "no"); }\n'
    (file := tmp_path / "k.cu").write_text(source if is_its_text else SECRET, newline="\r\n")
    os.utime(file, (0, 0))
    job.compile(source, filename=str(file))["k"]((1,), (1,))
    job.synchronize()
    assert client.why(job.id).source[0].text == (source.split("\n")[1] if is_its_text else None)
