"""From points to maps and back."""

import numpy as np
import pytest
import torch

from memfit.cli.schema import of_stage
from memfit.models.sleap_unet import SleapUNet
from memfit.task.base import task_of
from memfit.tasks.pose.estimator import Estimator, Stage
from memfit.tasks.pose.geometry import anchors, factors, rescaled
from memfit.tasks.pose.metadata import Metadata
from memfit.tasks.pose.settings import DecodeSettings, PoseSettings
from memfit.tasks.pose.skeleton import Skeleton
from memfit.tasks.pose.targets import Grid, PoseLoss, affinity_fields, confidence_maps
from tests.parity import assert_fully_split, assert_parity
from tests.pose.animals import NODES, animals, make_project
from tests.runs import config, save, task_for, workload_of

LIMBS = [(0, 1), (1, 2)]


def grid(size, stride):
    return Grid.of(torch.empty(size[0] // stride, size[1] // stride).double(), stride)


@pytest.mark.parametrize(
    ("heads", "width", "count"), [([(1, 2)], 16, 1_953_105), ([(13, 4)], 24, 4_310_184 + 97 * 13)]
)
def test_the_networks_have_sleaps_sizes(heads, width, count):
    assert sum(weight.numel() for weight in SleapUNet(heads, width=width).parameters()) == count


def test_the_centroid_stage_is_that_network():
    task = task_for(conf="pose_topdown", stage="centroid")
    network = workload_of(task).network
    assert sum(weight.numel() for weight in network.parameters()) == 1_953_105


def test_a_field_falls_to_half_at_nine_pixels_and_animals_add_up():
    points = torch.tensor([[[[10.0, 20], [50, 20], [torch.nan] * 2]] * 2]).double()
    fields = affinity_fields(points, LIMBS, grid((40, 64), 1), 75)[0]
    assert fields[0, 20, 30] == 2
    assert fields[0, 29, 30] > 1 > fields[0, 30, 30]
    assert not fields[1:].any()


class Perfect:
    """Stands in for a network. It finds where its input lies from the frame's own pixels."""

    def __init__(self, stage, stride, points, size):
        self.stage, self.stride, self.points, self.size = stage, stride, points, size

    def predict(self, images):
        size, points = images.shape[2:], self.points[None]
        if self.stage == "instance":  # The frame's first two channels are ramps along x and y.
            corners = np.array([self._corner(crop) for crop in images.numpy()])
            middles = anchors(self.points, None)[None] - corners[:, None] - np.array(size[::-1]) / 2
            points = (self.points[np.linalg.norm(middles, axis=2).argmin(1)] - corners[:, None])[
                :, None
            ]
        if self.stage == "centroid":
            points = anchors(points, None)[:, :, None]
        points = torch.from_numpy(points)
        maps = confidence_maps(points, grid(size, self.stride), 2.5 * self.stride)
        return (
            [maps, affinity_fields(points, LIMBS, grid(size, 8), 75)]
            if self.stage == "bottomup"
            else [maps]
        )

    def _corner(self, crop):
        middle = np.array(crop.shape[:0:-1]) // 2
        return np.rint(crop[:2, middle[1], middle[0]] * self.size[::-1] - 0.5) - middle


@pytest.mark.parametrize("scale", [1, 0.5, 0.37, 1.5])
@pytest.mark.parametrize("stride", [1, 2, 4, 8])
@pytest.mark.parametrize("stages", [["single"], ["centroid", "instance"], ["bottomup"]])
def test_perfect_targets_decode_to_the_labels(stages, stride, scale):
    height, width = 333, 1001
    rng = np.random.default_rng(stride)
    truth = np.array([[[0.2, 0.1], [60, 90], [10, 170]], [[999.9, 331.7], [900, 250], [820, 300]]])
    truth[:, 1:] += rng.uniform(-5, 5, (2, 2, 2))
    truth = truth[:1] if stages == ["single"] else truth
    xs, ys = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    image, size = (
        np.dstack([xs, ys, xs]).astype(np.float32),
        np.rint(np.multiply((height, width), scale)),
    )
    points = rescaled(truth, factors((height, width), size))
    crop = (-(-int(220 * scale) // 8) * 8,) * 2

    def stage(name):
        metadata = Metadata(name, Skeleton(NODES), LIMBS, None, 3, [[0, 1]], crop, 2, 100.0)
        network = Perfect(name, stride, points, size)
        return Stage(network, torch.float32, 8, metadata, PoseSettings(output_stride=stride), scale)

    found = Estimator({name: stage(name) for name in stages}, DecodeSettings()).instances(image, "")
    assert np.abs(found[np.argsort(found[:, 0, 0]), :, :2] - truth).max() < 0.01


def loss(ignore_missing=True, limbs=(), reach=None):
    return PoseLoss(1, 1.0, ignore_missing, list(limbs), 1, 75.0, reach)


def test_a_missing_point_gets_no_loss_unless_asked():
    points = torch.tensor([[[[4.0, 4], [torch.nan] * 2]]])
    for ignore_missing in (True, False):
        maps = torch.ones(1, 2, 8, 8, requires_grad=True)
        loss(ignore_missing)([maps], points).backward()
        assert maps.grad[0, 0].any()
        assert maps.grad[0, 1].any() != ignore_missing
        assert maps.grad.isfinite().all()


def test_among_animals_it_gets_none_near_its_own():
    nothing = [torch.nan] * 2
    points = torch.tensor([[[[8.0, 8], nothing], [[50, 8], [55, 8]], [nothing, nothing]]])
    output = [torch.full((1, 2, 16, 64), 2.0, requires_grad=True) for _ in range(2)]
    loss(limbs=[(0, 1)], reach=12)(output, points).backward()
    maps, fields = (tensor.grad[0] for tensor in output)
    assert maps[0].all()
    for gradient in (maps[1], *fields):
        assert not gradient[:, :16].any()
        assert gradient[:, 21:].all()


def test_a_cell_counts_more_the_higher_its_target():
    points = torch.tensor([[[[2.0, 2]]]]).double()
    targets = confidence_maps(points, grid((16, 16), 1), 1)
    maps = (targets + 1).requires_grad_()
    PoseLoss(1, 1, True, [], 1, 1, None, peak_weight=10)([maps], points).backward()
    assert maps.grad[0, 0, [2, 15], [2, 15]].tolist() == pytest.approx([22 / 256, 2 / 256])


@pytest.mark.parametrize("model", [("model.width=2", "model.max_stride=8"), ("model=unet_small",)])
@pytest.mark.parametrize("recipe", ["pose_single", "pose_topdown", "pose_bottomup"])
def test_every_step_is_split_and_exact(recipe, model):
    whole = config(*model, "data.num_nodes=3", "data.crop=16", conf=recipe)
    for stage in (task_of(of_stage(whole, name)) for name in whole.stages()):
        work = workload_of(stage)
        batch = (tensor.double() for tensor in work.example(5, work.crop))
        auto = assert_parity(work.model.double(), work.loss_fn, *batch, micro_batch=2)
        assert_fully_split(auto.plan, 2)


def samples(*overrides, conf="pose_single", stage=""):
    task = task_for("data.root=project", *overrides, conf=conf, stage=stage)
    data = task.check()
    assert task.build(data.metadata).workload.crop == data.metadata.crop
    return task.samples(data)


def test_a_flip_swaps_left_and_right_and_keeps_every_slot():
    file = make_project(1)
    save(file.parent / "img000.png", np.zeros((32, 32, 3), np.uint8))
    head = file.read_text().splitlines()[:3]
    file.write_text("\n".join([*head, "img000.png,-1,-1,4,10,20,12"]))
    _, points, _ = samples("augment.rotation=0", "augment.horizontal_flip=1").augmented(0, 0)
    np.testing.assert_allclose(points, [[[np.nan] * 2, [11, 12], [27, 10]]])
    _, shifted = samples("augment.horizontal_flip=1", "augment.shift=5")[0, 0]
    assert shifted.isnan().tolist() == [[[True] * 2, [False] * 2, [False] * 2]]


@pytest.mark.parametrize(
    ("conf", "stage", "count"),
    [("pose_single", "", 1), ("pose_topdown", "instance", 2), ("pose_bottomup", "", 2)],
)
def test_points_stay_on_their_features(conf, stage, count):
    make_project(count=count)
    drawn = (
        "augment.rotation=180",
        "augment.scale_range=[0.8,1.2]",
        "augment.shift=3",
        "data.scale=1.5",
    )
    dataset = samples(*drawn, "augment.steps=[GaussianBlur]", conf=conf, stage=stage)
    seen = 0
    for index in range(len(dataset)):
        levels, instances, _ = dataset.augmented(1, index)
        for node, (x, y) in (pair for points in instances for pair in enumerate(points)):
            if 1 <= x < levels.shape[1] - 2 and 1 <= y < levels.shape[0] - 2:
                assert levels[round(y), round(x), node] > 150
                seen += 1
    assert seen > 20


def test_a_missing_point_and_one_on_the_border_keep_their_slots_through_albumentations():
    file, image = make_project(1), np.zeros((32, 32), np.uint8)
    image[7:10, 7:10] = 255
    save(file.parent / "img000.png", image)
    file.write_text("\n".join([*file.read_text().splitlines()[:3], "img000.png,NaN,NaN,32,10,8,8"]))
    levels, (points,), _ = samples("augment.steps=[{name:RandomGamma,p:1}]").augmented(0, 0)
    assert np.isnan(points[:, 0]).tolist() == [True, False, False]
    assert levels[round(points[2, 1]), round(points[2, 0])] > 200


def test_a_step_that_would_move_the_points_is_refused():
    with pytest.raises(ValueError, match="Rotate may move"):
        config("augment.steps=[Rotate]", conf="pose_single")


def test_frames_of_different_sizes_are_padded_to_one():
    file = make_project(6)
    save(file.parent / "img001.png", np.pad(animals(1)[0][..., 0], ((0, 20), (0, 0))))
    dataset = samples()
    assert {tuple(dataset[0, index][0].shape) for index in range(len(dataset))} == {(3, 80, 64)}
