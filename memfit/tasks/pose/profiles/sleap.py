"""Reads the JSON of SLEAP up to 1.4, with that program's defaults."""

from memfit.tasks.pose.profiles.profile import Profile

_ENDINGS = "_min", "_max", "_min_val", "_max_val", "_mean", "_stddev", "_min_gamma", "_max_gamma"


def translate(profile: Profile) -> None:
    head = profile.head("model.heads", "model.backbone")
    profile.unet("model.backbone.unet", 64, 2)
    profile.maps(f"{head}.confmaps" if profile.stage == "bottomup" else head, f"{head}.pafs")
    _data(profile)
    _optimisation(profile)
    _augmentation(profile, "optimization.augmentation_config")
    profile.pass_over("", "outputs name description sleap_version filename")


def _data(profile: Profile) -> None:
    profile.copy("data.labels", validation_fraction=("data.val_share", 0.1))
    profile.copy("data.preprocessing", input_scaling=("data.scale", 1.0))
    profile.colour("data.preprocessing")
    if profile.stage == "instance":
        profile.copy("data.instance_cropping", crop_size=("data.crop", None))
    if profile.stage in ("centroid", "instance"):  # It centres the crops, whatever the head says.
        profile.copy("data.instance_cropping", center_on_part=("pose.anchor", None))
    profile.require("data.labels", split_by_inds=False)
    profile.pass_over("data", "labels instance_cropping")
    profile.pass_over("data.preprocessing", "pad_to_stride resize_and_pad_to_target")
    profile.pass_over("data.preprocessing", "target_height target_width")


def _optimisation(profile: Profile) -> None:
    section = "optimization"
    profile.copy(
        section, batch_size=("train.batch_size", 8), initial_learning_rate=("optim.lr", 1e-4)
    )
    profile.require(section, optimizer="adam", online_shuffling=True)
    profile.keys |= {"optim.name": "adam", "optim.amsgrad": True, "optim.eps": 1e-7}
    names = f"{section}.batches_per_epoch", f"{section}.min_batches_per_epoch"
    profile.length((f"{section}.epochs", 100), *names)
    profile.mining(f"{section}.hard_keypoint_mining")

    rates, stopping = f"{section}.learning_rate_schedule", f"{section}.early_stopping"
    has_cuts = profile.get(f"{rates}.reduce_on_plateau", True)
    profile.set("optim.schedule", "plateau" if has_cuts else "constant", rates)
    if has_cuts:
        profile.copy(
            rates, reduction_factor=("optim.factor", 0.5), plateau_patience=("optim.patience", 5)
        )
        profile.copy(rates, min_learning_rate=("optim.min_lr", 1e-8))
        # Keras counts the last epoch of a cooldown towards the next plateau.
        name = f"{rates}.plateau_cooldown"
        profile.set("optim.cooldown", max(0, profile.get(name, 3) - 1), name)
    if profile.get(f"{stopping}.stop_training_on_plateau", True):
        profile.copy(stopping, plateau_patience=("train.patience", 10))
    profile.pass_over(section, "learning_rate_schedule early_stopping preload_data prefetch")
    profile.pass_over(
        section, "shuffle_buffer_size val_batches_per_epoch min_val_batches_per_epoch"
    )


def _augmentation(profile: Profile, section: str) -> None:
    def is_on(name: str) -> bool:
        profile.pass_over(section, " ".join(f"{name}{end}" for end in _ENDINGS))
        return bool(profile.get(f"{section}.{name}"))

    def numbers(name: str, full: float = 1, **defaults: float) -> list[float]:
        return [
            profile.get(f"{section}.{name}_{end}", value) / full for end, value in defaults.items()
        ]

    profile.set("augment.rotation", 0, f"{section}.rotate")
    profile.pass_over(section, "rotation_min_angle rotation_max_angle flip_horizontal")
    profile.pass_over(section, "random_crop_height random_crop_width")
    if is_on("rotate"):
        ends = (f"{section}.rotation_min_angle", -180), (f"{section}.rotation_max_angle", 180)
        profile.reach("augment.rotation", *ends)
    if is_on("translate"):
        profile.reach(
            "augment.shift", (f"{section}.translate_min", -5), (f"{section}.translate_max", 5)
        )
    if is_on("scale"):
        profile.set("augment.scale_range", numbers("scale", min=0.9, max=1.1), f"{section}.scale")
    if is_on("random_flip"):
        way = "horizontal" if profile.get(f"{section}.flip_horizontal", True) else "vertical"
        profile.set(f"augment.{way}_flip", 0.5, f"{section}.random_flip")
    if is_on("uniform_noise"):
        ranges = {"ranges": [numbers("uniform_noise", 255, min_val=0, max_val=10)]}
        profile.step(section, name="AdditiveNoise", spatial_mode="shared", noise_params=ranges, p=1)
    if is_on("gaussian_noise"):
        mean, deviation = numbers("gaussian_noise", 255, mean=5, stddev=1)
        profile.step(
            section, name="GaussNoise", mean_range=[mean] * 2, std_range=[deviation] * 2, p=1
        )
    if is_on("contrast"):
        gammas = numbers("contrast", 0.01, min_gamma=0.5, max_gamma=2)
        profile.step(section, name="RandomGamma", gamma_limit=gammas, p=1)
    if is_on("brightness"):
        added = numbers("brightness", 255, min_val=0, max_val=10)
        profile.step(
            section, name="RandomBrightnessContrast", brightness_limit=added, contrast_limit=0, p=1
        )
