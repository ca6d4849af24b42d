-- Hours count from 1970. Those that the charts no longer need are folded into their day's first.
CREATE TABLE IF NOT EXISTS tb_signal (
    hour INT NOT NULL,
    app_id BIGINT NOT NULL,
    views BIGINT NOT NULL,
    wishes BIGINT NOT NULL,
    carts BIGINT NOT NULL,
    installs BIGINT NOT NULL,
    PRIMARY KEY (hour, app_id)
) ENGINE = InnoDB;

-- One for each hour of each file that was counted, so that it is known when it comes again.
CREATE TABLE IF NOT EXISTS tb_signal_receipt (
    digest BIGINT UNSIGNED NOT NULL PRIMARY KEY,
    head BIGINT UNSIGNED NOT NULL,
    signals INT NOT NULL,
    hour INT NOT NULL,
    received BIGINT NOT NULL,
    KEY by_head (head),
    KEY by_hour (hour),
    KEY by_arrival (received)
) ENGINE = InnoDB;

-- Writers lock these rows, and so take turns.
INSERT IGNORE INTO tb_state (name, value) VALUES ('signals', '0'), ('campaigns', '0');

CREATE TABLE IF NOT EXISTS tb_campaign (
    slug VARCHAR(64) NOT NULL PRIMARY KEY,
    shelf VARCHAR(64) NOT NULL,
    starts_at DATETIME(6) NOT NULL,
    ends_at DATETIME(6) NOT NULL,
    -- When someone ended it by hand.
    stopped_at DATETIME(6),
    -- As the active control process last reported them.
    apps INT NOT NULL DEFAULT 0,
    warm BOOLEAN NOT NULL DEFAULT FALSE
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
