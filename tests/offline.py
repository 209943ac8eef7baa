"""The command line, with seeded random weights in place of a download for timm's tiny test network."""

import torch


def use_random_weights():
    import timm

    create = timm.create_model

    def create_offline(name, pretrained=False, **options):
        if not name.startswith("test_"):
            return create(name, pretrained, **options)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return create(name, False, **options | ({"zero_init_last": False} if "resnet" in name else {}))

    timm.create_model = create_offline


if __name__ == "__main__":
    from uda_nb.app.cli import main

    use_random_weights()
    main()
