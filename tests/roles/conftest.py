import pytest

from support.credentials import KEY, PASSWORD, make_certificate


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    for name, ca in {"ca": None, "stranger": None, "server": "ca", "client": "ca"}.items():
        make_certificate(folder, name, ca)
    texts = {"key": KEY, "wrong": "not-it", "password": PASSWORD, "users": f"alice:{PASSWORD}"}
    for name, text in texts.items():
        (folder / name).write_text(text + "\n")
    return folder
