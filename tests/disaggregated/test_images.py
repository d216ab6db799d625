"""Vision models give transformers' logits, and the same tokens mixed, split and on failover."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image as Pillow
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Processor

from baton import Image, InvalidRequestError, OutputConfig, Request, SamplingConfig
from baton.config import SpeculativeConfig
from baton.messages import BlocksAllocated, Token
from model_engine.multimodal import vision_towers
from model_engine.multimodal.images import decode_image
from tests.support.clusters import wait_for
from tests.support.encoder_models import download_model, serving
from tests.support.features import by_sequence
from tests.support.pipeline import LONG_TIMEOUT_S, worker
from tests.support.vision_models import (
    IMAGE_ID,
    SMOLVLM,
    encode_image_file,
    noise,
    red_disc,
    save_tiny_vision_model,
)
from worker_process.settings import HEARTBEAT_S

pytestmark = pytest.mark.slow


GREEDY = SamplingConfig(temperature=0)
IMAGES = [noise(50, 23), noise(9, 40, seed=1)]
FILE = encode_image_file(IMAGES[0])


def chat(num_images, question="what is it?"):
    parts = [
        part
        for _ in range(num_images)
        for part in ({"type": "image"}, {"type": "text", "text": question})
    ]
    return [{"role": "user", "content": parts or [{"type": "text", "text": question}]}]


def image_request(images, question="what is it?", **fields):
    inputs = [
        image if isinstance(image, Image) else Image(data=encode_image_file(image))
        for image in images
    ]
    fields = {"max_tokens": 12, "ignore_eos": True, "sampling": GREEDY} | fields
    return Request(messages=chat(len(inputs), question), images=inputs, **fields)


class Oracle:
    """A tiny vision model, saved in `folder`, and what transformers computes with it."""

    def __init__(self, folder, family):
        self.folder = folder
        self.has_grid = family.startswith("qwen")
        self.model, self._processor, self._tokenizer = save_tiny_vision_model(folder, family)

    def inputs(self, images):
        text = self._tokenizer.apply_chat_template(chat(len(images)), tokenize=False)
        if not images:
            return {"input_ids": torch.tensor([self._tokenizer.encode(text)])}
        if not self.has_grid:
            whole = Idefics3Processor(self._processor, self._tokenizer, image_seq_len=4)
            inputs = whole(text=text, images=[images], return_tensors="pt")
            return {name: inputs[name] for name in ("input_ids", "pixel_values")}
        # Qwen's whole processor needs torchvision.
        inputs = self._processor(images, return_tensors="pt")
        rows = iter(inputs["image_grid_thw"].prod(1) // 4)
        ids = [
            token_id
            for token_id in self._tokenizer.encode(text)
            for _ in range(next(rows) if token_id == IMAGE_ID else 1)
        ]
        return {"input_ids": torch.tensor([ids]), **inputs}

    def logits(self, images, output):
        inputs = self.inputs(images)
        inputs["input_ids"] = ids = torch.cat(
            [inputs["input_ids"], torch.tensor([output[:-1]])], dim=1
        )
        if self.has_grid:
            inputs["mm_token_type_ids"] = (ids == IMAGE_ID).int()
            self.model.model.rope_deltas = None
        return self.model(**inputs).logits[0, -len(output) :]

    def as_embeddings(self, image):
        inputs = {
            name: tensor for name, tensor in self.inputs([image]).items() if name != "input_ids"
        }
        rows = self.model.model.get_image_features(**inputs, return_dict=True).pooler_output[0]
        grid = tuple((inputs["image_grid_thw"][0, 1:] // 2).tolist()) if self.has_grid else (2, 3)
        return Image(embeddings=rows.numpy().tobytes(), grid=grid)


@pytest.fixture(scope="module", params=["idefics3", "qwen2_vl"])
def oracle(request, tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("vision"), request.param)


@pytest.fixture(scope="module")
def mixed(oracle):
    with serving(oracle.folder, mixed=[worker(reuse=False, threads=2)]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def split(oracle):
    generation = [
        worker(tokens_per_block=24, speculative_config=SpeculativeConfig(decoding_type="NGram"))
    ] * 2
    with serving(
        oracle.folder, context=[worker(max_num_tokens=11)], generation=generation
    ) as cluster:
        yield cluster


def check_logits(oracle, cluster, images, sent=None):
    [result] = cluster.results(
        image_request(sent or images, output=OutputConfig(generation_logits=True))
    )
    assert result.usage.prompt_tokens == oracle.inputs(images)["input_ids"].shape[1]
    expected = oracle.logits(images, result.output_token_ids[0])
    np.testing.assert_allclose(result.generation_logits[0], expected, atol=2e-4)


@pytest.mark.parametrize("images", [[], IMAGES[:1], IMAGES, [noise(3, 3)]], ids=len)
def test_the_logits_are_those_of_transformers(oracle, split, images):
    check_logits(oracle, split, images)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_the_later_models_of_each_family(tmp_path, family):
    oracle = Oracle(tmp_path, family)
    with serving(tmp_path, mixed=[worker()]) as cluster:
        check_logits(oracle, cluster, IMAGES)


def test_ready_embeddings_stand_for_their_image(oracle, split):
    check_logits(oracle, split, IMAGES, [oracle.as_embeddings(IMAGES[0]), IMAGES[1]])


@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_several_ranks(oracle, size):
    with serving(
        oracle.folder, context=[worker(max_num_tokens=30, **{size: 2})], generation=[worker()]
    ) as cluster:
        check_logits(oracle, cluster, IMAGES)


@pytest.mark.parametrize(
    "sampling", [GREEDY, SamplingConfig(temperature=1, seed=3, num_return_sequences=2)]
)
def test_split_from_the_cache_and_after_a_death_as_mixed(mixed, split, sampling):
    request = image_request(
        IMAGES, sampling=sampling, streaming=True, output=OutputConfig(log_probs=1)
    )
    expected = by_sequence(mixed.serve([request])[0])
    assert [by_sequence(split.serve([request])[0]) for _ in range(2)] == [expected] * 2

    for is_fatal in (
        lambda event: isinstance(event, Token) and event.position == 3,
        lambda event: isinstance(event, BlocksAllocated),
    ):
        global_id = split.start(replace(request, cache_salt=f"{sampling} {is_fatal}"))
        dead = split.kill_at(is_fatal)
        assert by_sequence(split.finish(global_id)) == expected
        split.restore(dead)


def test_blocks_are_reused_for_the_same_image_and_no_other(oracle, split):
    same_size = noise(50, 23, seed=2)
    questions = [(IMAGES[0], "one?"), (IMAGES[0], "two?"), (same_size, "one?")]
    first, second, other = (
        split.results(image_request([image], text, cache_salt="reuse"))[0].usage
        for image, text in questions
    )
    before_image = oracle.inputs([same_size])["input_ids"][0].tolist().index(IMAGE_ID)
    assert (first.cached_tokens, other.cached_tokens) == (0, before_image // 16 * 16)
    assert second.cached_tokens >= second.prompt_tokens - 32 > other.cached_tokens


def test_a_tower_that_is_slow_but_makes_progress_is_no_stuck_step(tmp_path, monkeypatch):
    def pause(*_):
        """Adds a pause to the step's time, kept in heartbeats, and has the worker check it."""
        if pauses_s:
            with loop._lock:
                loop._num_heartbeats_in_step += round(pauses_s.pop() / HEARTBEAT_S)
                num_heartbeats = loop._num_heartbeats_in_step
                loop._has_stopped.notify()
            wait_for(lambda: loop._num_heartbeats_in_step > num_heartbeats)

    def build_slow_model(vision):
        model = load(vision)
        for layer in model.vision_model.encoder.layers:
            layer.register_forward_pre_hook(pause)
        return model

    load = vision_towers._build_vision_model
    pauses_s = [LONG_TIMEOUT_S / 4] * 8
    monkeypatch.setattr(vision_towers, "_build_vision_model", build_slow_model)
    with serving(
        Oracle(tmp_path, "idefics3").folder,
        mixed=[worker(threads=1)],
        step_timeout_seconds=LONG_TIMEOUT_S,
    ) as cluster:
        loop = cluster.workers["mixed-0"]._loop
        assert len(cluster.results(image_request(IMAGES))[0].output_token_ids[0]) == 12
    assert not pauses_s


def test_tokenizing_expands_the_images_as_the_processor_does(oracle, mixed):
    assert (
        mixed.input_processor.tokenize_with_images(image_request(IMAGES), True)
        == oracle.inputs(IMAGES)["input_ids"][0].tolist()
    )


def test_only_a_worker_that_reads_prompts_loads_the_tower(oracle, monkeypatch):
    loads = []
    load = vision_towers._build_vision_model
    monkeypatch.setattr(
        vision_towers, "_build_vision_model", lambda vision: loads.append(1) or load(vision)
    )
    with serving(oracle.folder, context=[worker()], generation=[worker()] * 2) as cluster:
        assert len(loads) == 1
        cluster.serve([image_request(IMAGES), image_request(IMAGES[::-1])])
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (
            image_request([Image(data=b"not a picture")]),
            r"images\[0\] is broken, or in none of the formats",
        ),
        (image_request([IMAGES[0], Image(data=FILE[:-60])]), r"images\[1\] is a broken image file"),
        (
            image_request([Image(data=encode_image_file(Pillow.new("1", (9000, 8000))))]),
            "9000 x 8000 pixels, and the limit is",
        ),
        (
            image_request([Image(data=encode_image_file(Pillow.new("1", (8000, 8000))))] * 5),
            "320000000 pixels in all",
        ),
        (image_request([noise(402, 2)]), "aspect ratio may be at most 200"),
        (image_request([Image(data=FILE + bytes(20 << 20))]), "the limit is 20 MiB"),
        (image_request([Image(data=FILE)] * 65), "at most 64 entries"),
        (image_request([Image(data=FILE)] * 40), "maximum context length is 512 tokens"),
        (image_request([Image()]), "either data or embeddings"),
        (image_request([Image(embeddings=bytes(100), grid=(1, 1))]), "not rows of 64 float32"),
        (image_request([Image(embeddings=bytes(256), grid=(2, 2))]), "has 1 rows, but"),
        (image_request([Image(embeddings=b"\xff" * 256, grid=(1, 1))]), "only finite numbers"),
        (replace(image_request(IMAGES), images=[Image(data=FILE)]), "1 entries for 2 image parts"),
        (
            Request(messages=[{"role": "system", "content": [{"type": "image"}]}]),
            "only a user's message",
        ),
        (
            Request(messages=[{"role": "user", "content": [{"type": "video"}]}]),
            r"content\[0\] must be",
        ),
    ],
)
def test_what_cannot_be_seen_is_refused_by_name(mixed, request_, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        mixed.start(request_)


def test_an_image_token_that_a_user_types_is_text(mixed):
    plain, typed = (
        mixed.input_processor.tokenize(image_request(IMAGES, question))
        for question in ("a tag?", "is <image> a tag?")
    )
    assert typed.count(IMAGE_ID) == plain.count(IMAGE_ID) == len(IMAGES)
    assert "is <image> a tag?" in mixed.input_processor.detokenize(typed)


def test_an_image_is_read_as_a_viewer_shows_it():
    upright = np.asarray(IMAGES[0])
    exif = Pillow.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    turned = encode_image_file(IMAGES[0].transpose(Pillow.Transpose.ROTATE_90), exif=exif)
    assert (np.asarray(decode_image(turned)) == upright).all()
    assert (
        np.asarray(decode_image(encode_image_file(Pillow.new("RGBA", (4, 4), (0, 0, 0, 0))))) == 255
    ).all()
    assert (
        np.asarray(decode_image(encode_image_file(Pillow.new("I;16", (4, 4), 0x8000)))) == 128
    ).all()


@pytest.fixture
def shared_tile_embeddings(monkeypatch):
    """Has all of a test's workers share what the first one computes for a tile's pixels.

    Returns the shared embeddings. Once they are cleared, the real vision tower runs again.
    """
    encode_tile = vision_towers.VisionTower._encode_tile
    embeddings = {}

    def encode_tile_once(tower, tile):
        pixels = tile["pixel_values"].numpy().tobytes()
        if pixels not in embeddings:
            embeddings[pixels] = encode_tile(tower, tile)
        return embeddings[pixels]

    monkeypatch.setattr(vision_towers.VisionTower, "_encode_tile", encode_tile_once)
    return embeddings


def test_the_real_smolvlm(tmp_path, shared_tile_embeddings):
    """A tile takes seconds on a core, so the image is cut into fewer than the model's usual 17."""
    folder = shutil.copytree(
        download_model(SMOLVLM),
        tmp_path / "model",
        copy_function=lambda a, b: Path(b).symlink_to(a),
    )
    path = folder / "preprocessor_config.json"
    processor_settings = json.loads(path.read_text()) | {"size": {"longest_edge": 1024}}
    path.unlink()
    path.write_text(json.dumps(processor_settings))
    processor = AutoProcessor.from_pretrained(folder)
    question = "Describe the image."
    text = processor.apply_chat_template(chat(1, question), add_generation_prompt=True)
    inputs = processor(text=text, images=[red_disc()], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=12)[
        :, inputs["input_ids"].shape[1] :
    ].tolist()

    request = image_request([red_disc()], question, ignore_eos=False)
    settings = worker(dtype="float32", threads=2)
    with serving(folder, mixed=[settings]) as cluster:
        assert cluster.results(request)[0].output_token_ids == expected
    with serving(folder, context=[settings], generation=[settings] * 2) as cluster:
        assert cluster.results(request)[0].output_token_ids == expected
        global_id = cluster.start(request)
        cluster.kill_at(lambda event: isinstance(event, Token) and event.position == 4)
        [response] = cluster.finish(global_id)

        def clear_at_first_token(event):
            if isinstance(event, Token):
                shared_tile_embeddings.clear()
            return isinstance(event, Token)

        # That failover was served from caches. With a new salt and the context worker dead too,
        # the last generation worker has to load the vision tower and run it.
        global_id = cluster.start(replace(request, cache_salt="uncached"))
        assert cluster.kill_at(clear_at_first_token) == "context-0"
        [recomputed] = cluster.finish(global_id)
        assert shared_tile_embeddings
    assert recomputed.result.output_token_ids == expected
    assert response.result.output_token_ids == expected
    assert "red" in response.result.text
