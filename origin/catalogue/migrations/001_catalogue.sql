CREATE TABLE IF NOT EXISTS tb_category (
    category_id INT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    slug VARCHAR(64) NOT NULL UNIQUE,
    name VARCHAR(255) NOT NULL UNIQUE,
    -- Its name before the first rename, so that an old file still finds it.
    first_name VARCHAR(255),
    is_game BOOLEAN NOT NULL DEFAULT FALSE,
    KEY by_first_name (first_name),
    CONSTRAINT category_slug_fits_a_url CHECK (slug REGEXP '^[a-z0-9][a-z0-9_-]*$')
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS tb_app (
    app_id BIGINT NOT NULL PRIMARY KEY,
    app_name VARCHAR(255) COLLATE utf8mb4_unicode_520_ci NOT NULL,
    package_name VARCHAR(255) UNIQUE,
    icon_url VARCHAR(2000),
    developer VARCHAR(255),
    summary VARCHAR(2000),
    version VARCHAR(255),
    version_code BIGINT,
    download_url VARCHAR(2000),
    category_id INT,
    rating DOUBLE,
    price DECIMAL(15, 4),
    downloads BIGINT,
    size_bytes BIGINT,
    created_at DATETIME(6) DEFAULT CURRENT_TIMESTAMP(6),
    updated_at DATETIME(6) DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6),
    published BOOLEAN NOT NULL DEFAULT TRUE,
    description MEDIUMTEXT,
    extra MEDIUMTEXT,
    -- The collation's weights, which ignore case, accents and width. `reads.search_name` makes the same.
    -- They are stored because LIKE on a text index misses names where an emoji follows the prefix.
    search_name VARBINARY(800) AS (LEFT(WEIGHT_STRING(TRIM(
        REPLACE(REPLACE(REPLACE(REPLACE(app_name,
            CHAR(0xC4B1 USING utf8mb4), 'i'),
            CHAR(0xE28099 USING utf8mb4), CHAR(0x27 USING utf8mb4)),
            CHAR(0xE28093 USING utf8mb4), '-'),
            CHAR(0xE28094 USING utf8mb4), '-')
    )), 800)) STORED,
    KEY by_category (category_id, published, downloads DESC, app_id),
    -- So that listing every id reads a few megabytes, and not the whole table.
    KEY by_id (app_id, published),
    -- For the shelves' rules.
    KEY by_downloads (published, downloads DESC, app_id),
    KEY by_age (published, created_at, app_id, category_id),
    KEY by_name (search_name, app_id, published),
    -- No cascade: it would fire no trigger.
    CONSTRAINT app_category FOREIGN KEY (category_id) REFERENCES tb_category (category_id),
    CONSTRAINT app_id_is_positive CHECK (app_id > 0),
    CONSTRAINT published_is_0_or_1 CHECK (published IN (0, 1)),
    CONSTRAINT created_at_is_a_date CHECK (YEAR(created_at) * MONTH(created_at) * DAYOFMONTH(created_at) > 0),
    CONSTRAINT updated_at_is_a_date CHECK (YEAR(updated_at) * MONTH(updated_at) * DAYOFMONTH(updated_at) > 0),
    CONSTRAINT extra_is_an_object CHECK (extra IS NULL OR JSON_VALID(extra) AND JSON_TYPE(extra) = 'OBJECT')
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS tb_shelf (
    slug VARCHAR(64) NOT NULL PRIMARY KEY,
    title VARCHAR(255) NOT NULL,
    app_ids MEDIUMTEXT NOT NULL,
    -- Of the ids that a rule last stored. Once anyone else stores others, the rule leaves the shelf alone.
    rule_digest CHAR(64),
    CONSTRAINT shelf_slug_fits_a_url CHECK (slug REGEXP '^[a-z0-9][a-z0-9_-]*$'),
    CONSTRAINT app_ids_is_a_list_of_numbers CHECK (
        JSON_VALID(app_ids) AND JSON_TYPE(app_ids) = 'ARRAY' AND app_ids REGEXP '^.[0-9, ]*.$'
        AND app_ids NOT REGEXP '[0-9]{20}'
    )
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE IF NOT EXISTS tb_state (
    name VARCHAR(64) NOT NULL PRIMARY KEY,
    value MEDIUMTEXT NOT NULL
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin;

INSERT IGNORE INTO tb_state (name, value) VALUES ('last_made_up_id', '0');

INSERT IGNORE INTO tb_shelf (slug, title, app_ids, rule_digest) VALUES
    ('featured', 'Featured', '[]', SHA2('[]', 256)),
    ('new-games', 'New games', '[]', SHA2('[]', 256)),
    ('popular', 'Popular', '[]', SHA2('[]', 256)),
    ('top', 'Top chart', '[]', SHA2('[]', 256)),
    ('rising', 'Rising', '[]', SHA2('[]', 256));
