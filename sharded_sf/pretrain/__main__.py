"""`python -m sharded_sf.pretrain`, alone or under `accelerate launch`."""

from sharded_sf.pretrain.config import parse_config
from sharded_sf.pretrain.stopping import exit_status


def main() -> None:
    with exit_status():
        config = parse_config()
        # Imported only now: --help is quick, and a signal during the slow imports is already handled.
        from sharded_sf.pretrain import cluster
        from sharded_sf.pretrain.loop import train

        train(config)
        cluster.leave()


if __name__ == "__main__":
    main()
