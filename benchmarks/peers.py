"""The peers, as their users run them: the plain model with frozen weights, and their default settings unless noted."""

import sys
import types
from collections.abc import Callable

import foolbox
import torch
from torch import Tensor, nn

Peer = Callable[[nn.Module, Tensor, Tensor], Tensor]  # model, images in [0, 1], clean classes -> adversarials


def deepfool_l2(model: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    return _foolbox(foolbox.attacks.L2DeepFoolAttack(), model, images, classes)


def deepfool_linf(model: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    return _foolbox(foolbox.attacks.LinfDeepFoolAttack(), model, images, classes)


def _foolbox(attack: foolbox.Attack, model: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    return attack.run(foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device), images, classes)


def rounded(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round() / 255


@torch.no_grad()
def rescaled(model: nn.Module, images: Tensor, classes: Tensor, adversarials: Tensor) -> Tensor:
    """Each perturbation, enlarged by bisection until the rounded image fools the model."""
    low, high = (torch.full((len(images), 1, 1, 1), scale, device=images.device) for scale in (1.0, 4096.0))
    for _ in range(13):
        middle = (low * high).sqrt()
        fooled = (model(rounded(torch.lerp(images, adversarials, middle))).argmax(1) != classes).view_as(low)
        low, high = torch.where(fooled, low, middle), torch.where(fooled, middle, high)
    return rounded(torch.lerp(images, adversarials, high))


def _adv_lib() -> types.ModuleType:
    sys.modules.setdefault("visdom", types.ModuleType("visdom"))  # imported only for plots
    import adv_lib.attacks

    return adv_lib.attacks


def ddn_8bit(model: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    return _adv_lib().ddn(model, images, classes, steps=100)


def ddn_float(model: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    return _adv_lib().ddn(model, images, classes, steps=100, levels=None)


def fmn(model: nn.Module, images: Tensor, classes: Tensor, norm: float = 2, steps: int = 100) -> Tensor:
    """Under L∞ with its authors' step size for that norm."""
    return _adv_lib().fmn(model, images, classes, norm=norm, steps=steps, α_init=1 if norm == 2 else 10)


def fab(model: nn.Module, images: Tensor, classes: Tensor, norm: float) -> Tensor:
    return _adv_lib().fab(model, images, classes, norm=norm, n_iter=100)


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, norm: str, radius: float) -> Tensor:
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, norm=f"L{norm}", eps=radius, seed=0, device=images.device)
    return attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]


def minimum_margin(model: nn.Module, images: Tensor, labels: Tensor, norm: str, radius: float) -> Tensor:
    """The recipe of arXiv 2206.07314: 20 steps of APGD on the plain margin, for each of three classes."""
    from pyautoattack.autopgd_base import APGDAttack_targeted

    class OnTheMargin(APGDAttack_targeted):
        def dlr_loss_targeted(self, logits: Tensor, labels: Tensor) -> Tensor:
            return (logits.gather(1, self.y_target[:, None]) - logits.gather(1, labels[:, None]))[:, 0]

    attack = OnTheMargin(model, n_iter=20, norm=f"L{norm}", eps=radius, n_target_classes=3, device=images.device)
    return attack.perturb(images, labels)


def apgd(model: nn.Module, images: Tensor, labels: Tensor, norm: str, radius: float) -> Tensor:
    return _adv_lib().apgd(model, images, labels, eps=radius, norm=float(norm), n_iter=100, loss_function="ce")


def sdf(model: nn.Module, images: Tensor, classes: Tensor) -> Tensor:
    """Limited to each image's top 10 classes; it would otherwise take a gradient for all of them."""

    def one(image: Tensor) -> Tensor:
        top = model(image)[0].topk(10).indices
        return _adv_lib().sdf(lambda x: model(x)[:, top], image, classes.new_zeros(1), steps=100)

    return torch.cat([one(image) for image in images.split(1)])
