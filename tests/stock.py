"""Other people's models, with random weights, each called as its own documentation calls it.

With `tiny`, the same architecture is as narrow and shallow as its library allows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch
import transformers as hf
from monai import losses
from monai.networks import nets
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d

CLASSES = 5
Batch = tuple[Any, Any]


@dataclass(frozen=True)
class Stock:
    build: Callable[[int, bool], nn.Module]
    """From the side of its input, and whether it is to be tiny."""
    data: Callable[[int, int], Batch]
    """From the batch size and that side."""
    loss_fn: Callable[..., Tensor] | None
    side: int
    """Of a usual input."""
    small_side: int = 64


def _pixels(batch: int, side: int, rank: int = 2, channels: int = 3) -> Tensor:
    return torch.randn(batch, channels, *[side] * rank)


def _masks(batch: int, side: int) -> Batch:
    return _pixels(batch, side), torch.randint(CLASSES, (batch, side, side))


def _classes(batch: int, side: int) -> Batch:
    return _pixels(batch, side), torch.randint(CLASSES, (batch,))


def _volumes(batch: int, side: int) -> Batch:
    return _pixels(batch, side, 3, 1), torch.randint(CLASSES, (batch, 1, side, side, side))


def _by_name(data: Callable[[int, int], Batch]) -> Callable[[int, int], Batch]:
    def named(batch: int, side: int) -> Batch:
        return dict(zip(("pixel_values", "labels"), data(batch, side), strict=True)), None

    return named


def _counts(batch: int) -> list[int]:
    return torch.randint(1, 7, (batch,)).tolist()


def _objects(count: int, side: int) -> dict[str, Tensor]:
    corners = torch.rand(count, 2) * side / 2
    boxes = torch.cat([corners, corners + side / 8 + torch.rand(count, 2) * side / 3], 1)
    masks = torch.zeros(count, side, side, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    points = corners[:, None] + torch.rand(count, 17, 2) * side / 8
    keypoints = torch.cat([points, torch.ones(count, 17, 1)], 2).float()
    labels = torch.ones(count, dtype=torch.int64)
    return {"boxes": boxes, "labels": labels, "masks": masks, "keypoints": keypoints}


def _scenes(batch: int, side: int) -> Batch:
    images = [torch.rand(3, side, side) for _ in range(batch)]
    return (images, [_objects(count, side) for count in _counts(batch)]), None


def _instances(batch: int, side: int) -> Batch:
    objects = [_objects(count, side) for count in _counts(batch)]
    return {
        "pixel_values": _pixels(batch, side),
        "mask_labels": [each["masks"].to(torch.get_default_dtype()) for each in objects],
        "class_labels": [each["labels"] for each in objects],
    }, None


def _boxes(batch: int, side: int) -> Batch:
    labels = [
        {"class_labels": torch.randint(CLASSES, (n,)), "boxes": 0.25 + torch.rand(n, 4) / 4}
        for n in _counts(batch)
    ]
    return {"pixel_values": _pixels(batch, side), "labels": labels}, None


def _heatmaps(batch: int, side: int) -> Batch:
    return {"pixel_values": _pixels(batch, side)}, torch.rand(batch, CLASSES, side // 4, side // 4)


def _sentences(batch: int, length: int) -> Batch:
    mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
    tokens = {
        "input_ids": torch.randint(1, 99, (batch, length)) * mask,
        "attention_mask": mask.long(),
    }
    return hf.BatchEncoding(tokens | {"labels": torch.randint(CLASSES, (batch,))}), None


def _transformer(tiny: bool, layers: int = 4) -> dict[str, int]:
    sizes = dict(hidden_size=16, num_attention_heads=2, intermediate_size=16)
    return sizes | dict(num_hidden_layers=layers) if tiny else {}


def _swin(tiny: bool) -> Any:
    sizes = dict(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 1, 2, 2], window_size=2)
    return hf.SwinConfig(out_indices=[1, 2, 3, 4], **sizes if tiny else {})


def _segformer(side: int, tiny: bool) -> nn.Module:
    sizes = dict(depths=[1] * 4, hidden_sizes=[4, 8, 10, 16], decoder_hidden_size=8) if tiny else {}
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19, **sizes))


def _upernet(side: int, tiny: bool) -> nn.Module:
    sizes = dict(hidden_size=8, auxiliary_channels=8, auxiliary_in_channels=32) if tiny else {}
    sizes = sizes or dict(auxiliary_in_channels=384)
    config = hf.UperNetConfig(backbone_config=_swin(tiny), num_labels=19, **sizes)
    return hf.UperNetForSemanticSegmentation(config)


def _dpt(side: int, tiny: bool) -> nn.Module:
    neck = dict(backbone_out_indices=[0, 1, 2, 3], neck_hidden_sizes=[4] * 4, fusion_hidden_size=8)
    sizes = _transformer(tiny) | (neck if tiny else {})
    return hf.DPTForSemanticSegmentation(hf.DPTConfig(image_size=side, num_labels=CLASSES, **sizes))


def _beit(side: int, tiny: bool) -> nn.Module:
    config = hf.BeitConfig(
        image_size=side,
        num_labels=CLASSES,
        use_relative_position_bias=True,
        out_indices=[1, 2, 3, 4] if tiny else [3, 5, 7, 11],
        auxiliary_channels=8 if tiny else 256,
        **_transformer(tiny),
    )
    return hf.BeitForSemanticSegmentation(config)


def _vitpose(side: int, tiny: bool) -> nn.Module:
    sizes = dict(hidden_size=16, num_attention_heads=2, num_hidden_layers=2) if tiny else {}
    backbone = hf.VitPoseBackboneConfig(image_size=[side] * 2, out_indices=[-1], **sizes)
    return hf.VitPoseForPoseEstimation(
        hf.VitPoseConfig(backbone_config=backbone, num_labels=CLASSES)
    )


def _mask2former(side: int, tiny: bool) -> nn.Module:
    widths = ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim")
    sizes = dict.fromkeys((*widths, "dim_feedforward"), 32) | dict(train_num_points=32)
    sizes |= dict(encoder_layers=1, decoder_layers=2, num_queries=8, num_attention_heads=2)
    config = hf.Mask2FormerConfig(
        backbone_config=_swin(tiny), num_labels=CLASSES, **sizes if tiny else {}
    )
    return hf.Mask2FormerForUniversalSegmentation(config)


def _detr(side: int, tiny: bool) -> nn.Module:
    narrow = dict(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4) if tiny else {}
    sizes = dict(d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, num_queries=8)
    sizes |= dict(encoder_layers=1, decoder_layers=1)
    backbone = hf.ResNetConfig(out_features=["stage4"], **narrow)
    config = hf.DetrConfig(backbone_config=backbone, num_labels=CLASSES, **sizes if tiny else {})
    return hf.DetrForObjectDetection(config)


def _bert(side: int, tiny: bool) -> nn.Module:
    sizes = _transformer(tiny, 2) | (dict(vocab_size=99) if tiny else {})
    return hf.BertForSequenceClassification(hf.BertConfig(num_labels=CLASSES, **sizes))


def _vit(side: int, tiny: bool) -> nn.Module:
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=side, num_labels=CLASSES))


def _convnext(side: int, tiny: bool) -> nn.Module:
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=CLASSES))


def _dynunet(side: int, tiny: bool) -> nn.Module:
    strides, filters = [1, 2, 2, 2], [4, 4, 8, 8] if tiny else None
    supervision = dict(deep_supervision=True, deep_supr_num=2)
    return nets.DynUNet(3, 1, CLASSES, [3] * 4, strides, strides[1:], filters, **supervision)


def _deeply_supervised(output: Tensor, labels: Tensor) -> Tensor:
    return sum(0.5**depth * _DICE(head, labels) for depth, head in enumerate(output.unbind(1)))


def _swin_unetr(side: int, tiny: bool) -> nn.Module:
    sizes = dict(feature_size=12, depths=(2, 1, 1, 1), window_size=4) if tiny else {}
    return nets.SwinUNETR(3, CLASSES, spatial_dims=2, **sizes)


def _detector(name: str, side: int, tiny: bool) -> nn.Module:
    options = dict(num_classes=2, min_size=side, max_size=side)
    if not tiny:
        return models.get_model(f"{name.lower()}_resnet50_fpn", weights_backbone=None, **options)
    width, levels, extra = 16, [1, 2, 3, 4], None
    if name == "RetinaNet":
        levels, extra = levels[1:], detection.retinanet.LastLevelP6P7(width, width)
    else:
        options |= dict(box_batch_size_per_image=4, rpn_post_nms_top_n_train=8)
    if name == "MaskRCNN":
        options["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(width, (8, 256), 1)
    if name == "KeypointRCNN":
        options["keypoint_head"] = detection.keypoint_rcnn.KeypointRCNNHeads(width, (8, 512))
    body = models.ResNet(models.resnet.BasicBlock, [1] * 4, norm_layer=FrozenBatchNorm2d)
    returned = {f"layer{level}": str(index) for index, level in enumerate(levels)}
    backbone = BackboneWithFPN(body, returned, [32 << level for level in levels], width, extra)
    for frozen in (body.conv1, body.layer1):
        frozen.requires_grad_(False)
    return getattr(detection, name)(backbone, **options)


def _with_auxiliary(output: dict[str, Tensor], masks: Tensor) -> Tensor:
    return sum(F.cross_entropy(logits, masks) for logits in output.values())


def _same(make: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> Any:
    """A model that has only one size."""
    return lambda side, tiny: make(*args, **kwargs)


def _timm(name: str, sized: bool = False) -> Stock:
    def build(side: int, tiny: bool) -> nn.Module:
        return timm.create_model(name, num_classes=CLASSES, **dict(img_size=side) if sized else {})

    return Stock(build, _classes, F.cross_entropy, 384)


def _smp(architecture: str, encoder: str, small_side: int = 64) -> Stock:
    build = _same(smp.create_model, architecture, encoder, None, classes=CLASSES)
    return Stock(build, _masks, smp.losses.DiceLoss("multiclass"), 512, small_side)


def _torchvision(name: str, **options: Any) -> Stock:
    build = _same(models.get_model, name, weights_backbone=None, num_classes=CLASSES, **options)
    return Stock(build, _masks, _with_auxiliary, 512)


_DICE = losses.DiceCELoss(to_onehot_y=True, softmax=True)
_MONAI_UNET = 3, 1, CLASSES, (16, 32, 64, 128), (2, 2, 2)

STOCK = {
    "transformers SegFormer-B0": Stock(_segformer, _by_name(_masks), None, 512),
    "transformers UperNet, Swin-T": Stock(_upernet, _by_name(_masks), None, 512),
    "transformers DPT": Stock(_dpt, _by_name(_masks), None, 384),
    "transformers BEiT": Stock(_beit, _by_name(_masks), None, 384),
    "transformers ViTPose": Stock(_vitpose, _heatmaps, lambda o, y: F.mse_loss(o.heatmaps, y), 256),
    "transformers Mask2Former, Swin-T": Stock(_mask2former, _instances, None, 512),
    "transformers DETR": Stock(_detr, _boxes, None, 512),
    "transformers BERT": Stock(_bert, _sentences, None, 512, 16),
    "transformers ViT-B": Stock(_vit, _by_name(_classes), None, 384),
    "transformers ConvNeXt-T": Stock(_convnext, _by_name(_classes), None, 384),
    "timm ResNet-50": _timm("resnet50"),
    "timm EfficientNet-B0": _timm("efficientnet_b0"),
    "timm HRNet-W18": _timm("hrnet_w18_small"),
    "timm RegNetY": _timm("regnety_008"),
    "timm Swin-T": _timm("swin_tiny_patch4_window7_224", sized=True),
    "timm DeiT-S": _timm("deit_small_patch16_224", sized=True),
    "smp UNet, ResNet-34": _smp("unet", "resnet34"),
    "smp UNet++, ResNet-18": _smp("unetplusplus", "resnet18"),
    "smp FPN, MiT-B0": _smp("fpn", "mit_b0"),
    "smp DeepLabV3+, MobileNetV2": _smp("deeplabv3plus", "mobilenet_v2"),
    "smp PSPNet, ResNet-18": _smp("pspnet", "resnet18"),
    "smp MAnet, ResNet-18": _smp("manet", "resnet18"),
    "torchvision FCN": _torchvision("fcn_resnet50", aux_loss=True),
    "torchvision LR-ASPP": _torchvision("lraspp_mobilenet_v3_large"),
    "torchvision Mask R-CNN": Stock(partial(_detector, "MaskRCNN"), _scenes, None, 512),
    "torchvision Keypoint R-CNN": Stock(partial(_detector, "KeypointRCNN"), _scenes, None, 512),
    "torchvision RetinaNet": Stock(partial(_detector, "RetinaNet"), _scenes, None, 512),
    "MONAI DynUNet, deep supervision": Stock(_dynunet, _volumes, _deeply_supervised, 48, 16),
    "MONAI SwinUNETR": Stock(_swin_unetr, _masks, lambda o, y: _DICE(o, y[:, None]), 512),
    "MONAI UNet": Stock(_same(nets.UNet, *_MONAI_UNET, num_res_units=2), _volumes, _DICE, 96, 16),
    "MONAI SegResNet": Stock(_same(nets.SegResNet, out_channels=CLASSES), _volumes, _DICE, 96, 16),
    "MONAI AttentionUnet": Stock(_same(nets.AttentionUnet, *_MONAI_UNET), _volumes, _DICE, 64, 16),
}
