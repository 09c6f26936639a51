-- The tables and the rows that are copied. Odd values are left to the comparison of the default format.
SET NAMES utf8mb4;
SET time_zone = '+00:00';
CREATE TABLE kinds (
  id INT PRIMARY KEY, i8 TINYINT, u8 TINYINT UNSIGNED, i16 SMALLINT, u16 SMALLINT UNSIGNED, i24 MEDIUMINT,
  u24 MEDIUMINT UNSIGNED, u32 INT UNSIGNED, i64 BIGINT, u64 BIGINT UNSIGNED, price DECIMAL(10,2), vast DECIMAL(65,30),
  f32 FLOAT, f64 DOUBLE, bit1 BIT(1), bit12 BIT(12), yr YEAR, day DATE, t0 TIME, t6 TIME(6), dt0 DATETIME,
  dt3 DATETIME(3), dt6 DATETIME(6), ts TIMESTAMP(3) NULL, word VARCHAR(20), bin BINARY(4), blb BLOB,
  size ENUM('small','x,y'), tags SET('a','b'), doc JSON, pt POINT, line LINESTRING, fallback INT DEFAULT 7
);
INSERT INTO kinds VALUES
  (1, -1, 200, -300, 40000, -7, 9000000, 3000000000, -5000000000, 9000000000000000000, 12.50, 0.000000000001,
   1.5, 0.1, 1, 0x0A01, 2024, '2024-02-29', '12:34:00', '01:02:03.120450', '2024-10-27 02:30:00',
   '2024-10-27 02:30:00.120', '2024-10-27 02:30:00.123456', '2024-10-27 01:30:00.123', 'héllo 😀', x'FBFF', x'FBEFBE00',
   'small', 'a,b', '[1]', POINT(1.5, 2), ST_GeomFromText('LINESTRING(0 0,1 1)'), 1);
INSERT INTO kinds (id, u64, price, vast, day, t0, dt0, dt6, blb)
  VALUES (2, 128, -0.01, -12345678901234567890.5, '1969-12-31', '00:00:00', '1969-12-31 23:59:59',
          '1969-12-31 23:59:59.999999', '');
INSERT INTO kinds (id) VALUES (3);
CREATE TABLE typed_key (
  amount DECIMAL(8,2), big BIGINT UNSIGNED, raw VARBINARY(8), day DATE, PRIMARY KEY (amount, big, raw, day)
);
INSERT INTO typed_key VALUES (1.50, 200, x'FBFF', '2024-02-29');
CREATE TABLE customers (
  id INT PRIMARY KEY, region VARCHAR(8) NOT NULL, email VARCHAR(200), phone VARCHAR(20), card VARCHAR(20),
  bio TEXT, photo BLOB, password VARCHAR(20)
);
INSERT INTO customers VALUES
  (1, 'north', 'zoë😀@example.com', '555-0100', '4111', 'Ünïcode and more', x'0102030405060708', 'one'),
  (2, 'south', NULL, NULL, NULL, NULL, NULL, NULL);
CREATE TABLE accounts (login VARCHAR(80) PRIMARY KEY, n INT);
INSERT INTO accounts VALUES ('ann', 1);
CREATE TABLE orders_1 (id INT PRIMARY KEY, total INT);
CREATE TABLE orders_2 LIKE orders_1;
CREATE TABLE visits (page VARCHAR(20), n INT);
CREATE TABLE finish (id INT PRIMARY KEY);
