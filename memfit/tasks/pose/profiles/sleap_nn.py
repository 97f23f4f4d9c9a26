"""Reads the YAML of sleap-nn, which SLEAP uses from 1.5 on, with that program's defaults."""

import numpy as np

from memfit.tasks.pose.profiles.profile import Profile

_BOOKKEEPING = (
    "val_data_loader train_data_loader.num_workers model_ckpt trainer_devices profiler use_wandb "
    "trainer_device_indices trainer_accelerator trainer_strategy enable_progress_bar keep_viz "
    "wandb visualize_preds_during_training viz_img_format save_ckpt ckpt_dir run_name zmq eval"
)
_STORAGE = (
    "train_labels_path val_labels_path test_file_path provider data_pipeline_fw cache_img_path "
    "use_existing_imgs delete_cache_imgs_after_training parallel_caching cache_workers skeletons "
    "identity negative_loss_weight bbox_source"
)


def translate(profile: Profile) -> None:
    head = profile.head("model_config.head_configs", "model_config.backbone_config")
    profile.unet("model_config.backbone_config.unet", 32, 1.5)
    profile.maps(f"{head}.confmaps", f"{head}.pafs")
    profile.pass_over(f"{head}.confmaps", "focal_loss_beta focal_loss_pos_threshold")
    profile.pass_over("model_config", "init_weights total_params")
    _data(profile, "data_config")
    _trainer(profile, "trainer_config")
    section = "data_config.augmentation_config"
    profile.set("augment.rotation", 0, section)
    if profile.get("data_config.use_augmentations_train", True):
        _geometry(profile, f"{section}.geometric")
        _intensity(profile, f"{section}.intensity")
    profile.pass_over(section)
    profile.pass_over("", "name description sleap_nn_version filename")


def _data(profile: Profile, section: str) -> None:
    images = f"{section}.preprocessing"
    profile.copy(section, validation_fraction=("data.val_share", 0.1))
    profile.require(section, user_instances_only=True)
    profile.copy(images, scale=("data.scale", 1.0))
    profile.colour(images)
    if profile.stage == "instance" and (side := profile.get(f"{images}.crop_size")):
        scaled = np.rint(np.multiply(side, profile.keys["data.scale"]))  # It crops first.
        profile.set("data.crop", scaled.astype(int).tolist(), f"{images}.crop_size")
    profile.require(images, crop_mode="fixed", crop_centering="auto")
    profile.require(f"{images}.tiling", enabled=False)
    profile.pass_over(images, "max_height max_width crop_size min_crop_size crop_padding tiling")
    profile.pass_over(
        images, "crop_bbox_aspect crop_bbox_padding crop_bbox_min_size background_fill"
    )
    profile.pass_over(section, _STORAGE)


def _trainer(profile: Profile, section: str) -> None:
    profile.copy(f"{section}.train_data_loader", batch_size=("train.batch_size", 4))
    profile.require(f"{section}.train_data_loader", shuffle=True)
    profile.copy(f"{section}.optimizer", lr=("optim.lr", 1e-4), amsgrad=("optim.amsgrad", False))
    profile.copy(section, seed=("seed", None))
    name = profile.get(f"{section}.optimizer_name", "Adam").lower()
    profile.set("optim.name", name, f"{section}.optimizer_name")
    profile.keys |= {"optim.eps": 1e-8, "optim.weight_decay": 0.01 if name == "adamw" else 0.0}
    names = f"{section}.train_steps_per_epoch", f"{section}.min_train_steps_per_epoch"
    profile.length((f"{section}.max_epochs", 100), *names)
    profile.mining(f"{section}.online_hard_keypoint_mining")

    rates, stopping = f"{section}.lr_scheduler.reduce_lr_on_plateau", f"{section}.early_stopping"
    has_cuts = not profile.is_null(rates)
    profile.set("optim.schedule", "plateau" if has_cuts else "constant", f"{section}.lr_scheduler")
    if has_cuts:
        profile.copy(rates, factor=("optim.factor", 0.5), cooldown=("optim.cooldown", 3))
        profile.copy(rates, min_lr=("optim.min_lr", 1e-8))
        # torch cuts the rate one epoch after its patience has run out.
        profile.set("optim.patience", profile.get(f"{rates}.patience", 5) + 1, f"{rates}.patience")
    if profile.get(f"{stopping}.stop_training_on_plateau", True):
        profile.copy(stopping, patience=("train.patience", 10))
    profile.pass_over(section, f"lr_scheduler.reduce_lr_on_plateau early_stopping {_BOOKKEEPING}")


def _geometry(profile: Profile, section: str) -> None:
    chances = {
        name: None if profile.is_null(key := f"{section}.{name}_p") else profile.get(key, default)
        for name, default in dict(rotation=1, scale=1, translate=None).items()
    }

    def is_always(name: str) -> bool:
        chance = chances[name] or 0
        if set(chances.values()) == {None}:  # Only then does one chance hold for all three.
            name, chance = "affine", profile.get(f"{section}.affine_p", 0)
        if chance not in (0, 1):
            profile.refuse(f"{section}.{name}_p", "Set it to 0 or 1.")
        return bool(chance)

    if profile.is_null(section):
        return
    if is_always("rotation"):
        profile.reach(
            "augment.rotation", (f"{section}.rotation_min", -15), (f"{section}.rotation_max", 15)
        )
    if is_always("scale"):
        ends = [profile.get(f"{section}.scale_min", 0.9), profile.get(f"{section}.scale_max", 1.1)]
        profile.set("augment.scale_range", ends, f"{section}.scale_min")
    shifts = (profile.get(f"{section}.translate_{side}") for side in ("width", "height"))
    if any(shifts) and is_always("translate"):
        profile.require(section, translate_width=0, translate_height=0)
    profile.copy(section, flip_p=("augment.horizontal_flip", None))
    profile.require(section, erase_p=0, mixup_p=0)


def _intensity(profile: Profile, section: str) -> None:
    def numbers(name: str, **defaults: float) -> list[float]:
        return [profile.get(f"{section}.{name}_{end}", value) for end, value in defaults.items()]

    if chance := profile.get(f"{section}.uniform_noise_p"):
        ranges = {"ranges": [numbers("uniform_noise", min=0, max=0.04)]}
        profile.step(
            section, name="AdditiveNoise", spatial_mode="shared", noise_params=ranges, p=chance
        )
    if chance := profile.get(f"{section}.gaussian_noise_p"):
        mean, deviation = numbers("gaussian_noise", mean=0, std=0.02)
        profile.step(
            section, name="GaussNoise", mean_range=[mean] * 2, std_range=[deviation] * 2, p=chance
        )
    for name in ("contrast", "brightness"):
        if chance := profile.get(f"{section}.{name}_p"):
            factors = dict(brightness=0, contrast=0, saturation=0, hue=0) | {
                name: numbers(name, min=0.9, max=1.1)
            }
            profile.step(section, name="ColorJitter", **factors, p=chance)
