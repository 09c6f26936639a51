-- Every column type of MySQL 8.4, and every kind of key.
SET NAMES utf8mb4;
SET sql_mode = '';
CREATE TABLE all_types (
  id INT PRIMARY KEY, touched INT NOT NULL DEFAULT 0,
  i8 TINYINT, u8 TINYINT UNSIGNED, i16 SMALLINT, u16 SMALLINT UNSIGNED, i24 MEDIUMINT, u24 MEDIUMINT UNSIGNED,
  i32 INT, u32 INT UNSIGNED, i64 BIGINT, u64 BIGINT UNSIGNED, zerofilled INT(6) ZEROFILL,
  flag BOOLEAN, tiny1 TINYINT(1),
  dec10_0 DECIMAL(10,0), dec18_9 DECIMAL(18,9), dec30_4 DECIMAL(30,4), dec65_5 DECIMAL(65,5), dec65_30 DECIMAL(65,30),
  dec5_5 DECIMAL(5,5), udec DECIMAL(6,2) UNSIGNED,
  f32 FLOAT, f32_fixed FLOAT(7,3), f64 DOUBLE, f64_fixed DOUBLE(12,4),
  bit1 BIT(1), bit7 BIT(7), bit12 BIT(12), bit64 BIT(64),
  day DATE, yr YEAR,
  t0 TIME, t1 TIME(1), t2 TIME(2), t3 TIME(3), t4 TIME(4), t5 TIME(5), t6 TIME(6),
  dt0 DATETIME, dt1 DATETIME(1), dt2 DATETIME(2), dt3 DATETIME(3), dt4 DATETIME(4), dt5 DATETIME(5), dt6 DATETIME(6),
  ts0 TIMESTAMP NULL, ts1 TIMESTAMP(1) NULL, ts2 TIMESTAMP(2) NULL, ts3 TIMESTAMP(3) NULL, ts4 TIMESTAMP(4) NULL,
  ts5 TIMESTAMP(5) NULL, ts6 TIMESTAMP(6) NULL,
  ch CHAR(8), ch_wide CHAR(255), vc VARCHAR(40), vc_wide VARCHAR(1000), vc_bin VARCHAR(20) COLLATE utf8mb4_bin,
  tiny_text TINYTEXT, txt TEXT, medium_text MEDIUMTEXT, long_text LONGTEXT,
  latin VARCHAR(8) CHARSET latin1, chinese VARCHAR(8) CHARSET gbk, wide VARCHAR(8) CHARSET utf16,
  wide_ch CHAR(8) CHARSET utf16, plain VARCHAR(8) CHARSET ascii, mb3 VARCHAR(8) CHARSET utf8mb3,
  latin_text TEXT CHARSET latin1,
  bin BINARY(6), vbin VARBINARY(20), tiny_blob TINYBLOB, blb BLOB, medium_blob MEDIUMBLOB, long_blob LONGBLOB,
  en ENUM('small','x,y','o''k','größe'), latin_en ENUM('a','é') CHARSET latin1, st SET('a','b','c','ü'),
  st64 SET('m1','m2','m3','m4','m5','m6','m7','m8','m9','m10','m11','m12','m13','m14','m15','m16','m17','m18','m19',
    'm20','m21','m22','m23','m24','m25','m26','m27','m28','m29','m30','m31','m32','m33','m34','m35','m36','m37','m38',
    'm39','m40','m41','m42','m43','m44','m45','m46','m47','m48','m49','m50','m51','m52','m53','m54','m55','m56','m57',
    'm58','m59','m60','m61','m62','m63','m64'),
  doc JSON, opaque JSON,
  geo GEOMETRY, pt POINT, pt4326 POINT, line LINESTRING, poly POLYGON, mpt MULTIPOINT, mline MULTILINESTRING,
  mpoly MULTIPOLYGON, geos GEOMETRYCOLLECTION,
  default_int INT DEFAULT 7, default_text VARCHAR(8) DEFAULT 'seven', default_day DATE DEFAULT '2007-07-07',
  hidden INT INVISIBLE, stored_sum BIGINT AS (i8 + 1) STORED, virtual_sum BIGINT AS (i8 + 2) VIRTUAL
) CHARSET utf8mb4;
CREATE TABLE zero_dates (
  id INT PRIMARY KEY, touched INT NOT NULL DEFAULT 0,
  day DATE, dt0 DATETIME, dt6 DATETIME(6), ts0 TIMESTAMP NULL, ts6 TIMESTAMP(6) NULL, yr YEAR,
  day_required DATE NOT NULL, dt0_required DATETIME NOT NULL, dt6_required DATETIME(6) NOT NULL,
  ts0_required TIMESTAMP NOT NULL, ts6_required TIMESTAMP(6) NOT NULL, yr_required YEAR NOT NULL, n INT
);
CREATE TABLE composite_key (a INT, note VARCHAR(20), b VARCHAR(20), PRIMARY KEY (b, a)) CHARSET utf8mb4;
CREATE TABLE typed_key (
  amount DECIMAL(8,2), day DATE, raw VARBINARY(8), big BIGINT UNSIGNED, note VARCHAR(20),
  PRIMARY KEY (amount, day, raw, big)
);
CREATE TABLE unique_key (note VARCHAR(20), code INT NOT NULL, UNIQUE KEY (code));
CREATE TABLE nullable_unique_key (note VARCHAR(20), code INT, UNIQUE KEY (code));
CREATE TABLE no_key (n INT, note VARCHAR(20));
CREATE TABLE many_keys (id INT PRIMARY KEY);
