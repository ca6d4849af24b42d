-- Ids come from UUID_SHORT: MariaDB holds an AUTO_INCREMENT lock until a long UPDATE ends, blocking other writers.
CREATE TABLE IF NOT EXISTS tb_outbox (
    id BIGINT UNSIGNED NOT NULL PRIMARY KEY,
    kind VARCHAR(16) NOT NULL,
    old_row MEDIUMTEXT,
    new_row MEDIUMTEXT
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS tb_change_log (
    position BIGINT NOT NULL PRIMARY KEY,
    previous BIGINT NOT NULL,
    hard_keys TEXT NOT NULL,
    soft_keys TEXT NOT NULL,
    events MEDIUMTEXT NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

INSERT INTO tb_change_log (position, previous, hard_keys, soft_keys, events)
SELECT ROUND(UNIX_TIMESTAMP(NOW(3)) * 1000), 0, 'all', '', '[]' FROM DUAL
WHERE NOT EXISTS (SELECT 1 FROM tb_change_log);
