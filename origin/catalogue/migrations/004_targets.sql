-- How far each CDN and webhook receiver has got. The log is kept for the slowest.
CREATE TABLE IF NOT EXISTS tb_target (
    name VARCHAR(255) NOT NULL PRIMARY KEY,
    -- It has confirmed everything up to here. NULL is nowhere: no part of the log would help it.
    position BIGINT,
    -- Where it will be once it has taken its rows of tb_message.
    queued BIGINT,
    error VARCHAR(255),
    -- When its allowance of calls is whole again, in seconds since 1970.
    rested_at DOUBLE NOT NULL DEFAULT 0,
    -- A digest of the settings under which it answered 410.
    gone CHAR(64)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- Webhooks on their way, so that a retry has the same id and body whatever restarts.
CREATE TABLE IF NOT EXISTS tb_message (
    target VARCHAR(255) NOT NULL,
    id VARCHAR(64) NOT NULL,
    body MEDIUMTEXT NOT NULL,
    PRIMARY KEY (target, id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

-- The webhooks that were taken in, so that a replay does nothing.
CREATE TABLE IF NOT EXISTS tb_receipt (
    digest CHAR(64) NOT NULL PRIMARY KEY,
    received_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP,
    KEY by_age (received_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;
