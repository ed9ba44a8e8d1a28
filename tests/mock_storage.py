"""Object storage with no network: s3://, gs:// and hf:// all serve one local folder."""

import errno
from contextlib import contextmanager
from unittest import mock

import fsspec


@contextmanager
def mock_storage(root):
    """Gives the file system. `reads` has each read's bytes, and the next reads raise whatever is in `errors`."""

    class Storage(fsspec.AbstractFileSystem):
        protocol, cachable = ("s3", "gs", "hf"), False

        def __init__(self):
            super().__init__()
            self.reads, self.errors = [], []

        def info(self, path, **_):
            name = self._strip_protocol(path)
            status, kind = (root / name).stat(), "directory" if (root / name).is_dir() else "file"
            return {"name": name, "size": status.st_size, "type": kind, "ETag": str(status.st_mtime_ns)}

        def ls(self, path, detail=True, **_):
            if not (folder := root / self._strip_protocol(path)).is_dir():
                raise FileNotFoundError(errno.ENOENT, path)
            return [self.info(str(file.relative_to(root))) for file in folder.iterdir()]

        def cat_file(self, path, start=None, end=None, **_):
            if self.errors:
                raise self.errors.pop(0)
            self.reads.append(end - start)
            with open(root / self._strip_protocol(path), "rb") as file:
                file.seek(start)
                return file.read(end - start)

    storage, real = Storage(), fsspec.filesystem
    with mock.patch(
        "fsspec.filesystem", lambda name, **options: storage if name in Storage.protocol else real(name, **options)
    ):
        yield storage
