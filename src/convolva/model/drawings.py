"""Answers written as images and videos: drawn on their originals, or as masks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from PIL import ExifTags, Image

from convolva.data.images import read_image
from convolva.data.sources import Frame, ImageSource, Page, UnreadableImage, Video, opened
from convolva.errors import InputError
from convolva.host.atomic import in_use
from convolva.host.console import note
from convolva.host.threads import in_threads
from convolva.model.inputs import Listed
from convolva.model.outputs import Key, Output, mirrored_paths, require_writable
from convolva.tasks.config import Config
from convolva.tasks.decoder import Answer, Failure, Result
from convolva.tasks.dense.decoder import Masked


@dataclass(frozen=True)
class _Kind:
    doing: str
    software: str  # signs a file, so that a later one of its kind may replace it
    name: Callable[[Path, Listed], str]  # from the original's
    as_video: bool  # or else a video gets a folder, with an image for each frame

    def refuse_to_replace(self, target: Path, folder: Path, original: bool = False) -> None:
        if original or (target.exists() and not self._is_ours(target)):
            what = "video" if target.suffix == ".mp4" else "image" if target.suffix else "file"
            raise InputError(f"{self.doing} into {folder} would overwrite the {what} {target}. Choose another folder.")

    def _is_ours(self, path: Path) -> bool:
        if path.is_dir():
            return not self.as_video
        if path.suffix == ".mp4":
            from convolva.model.video_files import is_drawn_video

            return is_drawn_video(path)
        try:
            with opened(path) as image:
                return image.getexif().get(ExifTags.Base.Software) == self.software
        except UnreadableImage:
            return not path.stat().st_size


def _drawing_name(file: Path, source: Listed) -> str:
    """Any other suffix stays in the name, so that a.tif and a.bmp do not meet."""
    if isinstance(source, Video):
        return file.name if file.suffix == ".mp4" else f"{file.name}.mp4"
    if isinstance(source, Page):
        return f"{file.name}.page{source.number:04}.png"
    return file.name if file.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{file.name}.png"


def _mask_name(file: Path, source: Listed) -> str:
    if isinstance(source, Video):
        return file.stem
    return file.stem + (f".page{source.number:04}.png" if isinstance(source, Page) else ".png")


_DRAWINGS = _Kind("Drawing", "Convolva", _drawing_name, as_video=True)
_MASKS = _Kind("Writing masks", "Convolva mask", _mask_name, as_video=False)


def _original(image: ImageSource) -> Image.Image:
    return Image.fromarray(read_image(image))


def drawings(
    folder: Path,
    inputs: Sequence[Listed],
    canvas: Callable[[ImageSource], Image.Image] = _original,
    names: Sequence[str] = (),
) -> Output:
    """Each answer for these inputs, drawn on what `canvas` makes of its image."""

    def draw(result: Result, source: ImageSource) -> Image.Image:
        result.draw(image := canvas(source), names)
        return image

    return _saved(folder, inputs, _DRAWINGS, draw)


def mask_images(folder: Path, inputs: Sequence[Listed], config: Config) -> Output:
    def mask(result: Result, source: ImageSource) -> Image.Image:
        assert isinstance(result, Masked)
        image = result.mask_image(config)
        if image.mode == "I":
            raise InputError(f"{result.image} has more objects than a 16-bit mask can number. Cut it, or use --json.")
        return image

    return _saved(folder, inputs, _MASKS, mask)


def _saved(
    folder: Path, inputs: Sequence[Listed], kind: _Kind, make: Callable[[Result, ImageSource], Image.Image]
) -> Output:
    targets = mirrored_paths(folder, inputs, kind.name)
    originals = {Path(file).resolve() for file, _ in targets}
    for target in targets.values():
        kind.refuse_to_replace(target, folder, target.resolve() in originals)

    def save(answer: Answer) -> tuple[Answer, Image.Image | None]:
        """With its image, if that is to go into a video."""
        result, source = answer
        if isinstance(result, Failure):
            return answer, None
        image, target = make(result, source), targets[result.image, result.page]
        if isinstance(source, Frame):
            if kind.as_video:
                return answer, image
            kind.refuse_to_replace(target := target / f"frame{result.frame:06}.png", folder)
        _save_image(image, target, kind.software)
        return answer, None

    def passed(answers: Iterable[Answer]) -> closing[Generator[Answer]]:
        require_writable(folder)
        return closing(_filmed(in_threads(save, answers), targets))

    return Output(targets.values(), passed)


def _save_image(image: Image.Image, target: Path, software: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    signature = Image.Exif()
    signature[ExifTags.Base.Software] = software
    try:
        image.save(target, quality=90, compress_level=1, exif=signature)
    except OSError as error:
        if not in_use(target, error):
            raise
        note(f"{target} is open in another program, so it still shows the earlier answer.")


def _filmed(drawn: Iterable[tuple[Answer, Image.Image | None]], targets: dict[Key, Path]) -> Generator[Answer]:
    """A video that is broken off, as by Ctrl-C, plays as far as it got."""
    for _, some in groupby(drawn, lambda drawing: getattr(drawing[0][1], "video", None)):
        with ExitStack() as stack:
            writer = None
            for (result, source), image in some:
                if image:
                    from convolva.model.video_files import VideoWriter

                    target = targets[result.image, None]
                    target.parent.mkdir(parents=True, exist_ok=True)
                    writer = writer or stack.enter_context(closing(VideoWriter(target, *image.size)))
                    writer.write(image, result.time or 0)
                yield result, source
