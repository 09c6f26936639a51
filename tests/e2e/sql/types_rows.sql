-- Rows for types_tables.sql, with keys counted from @base, so that one set can be copied and another streamed.
SET NAMES utf8mb4;
SET sql_mode = '', time_zone = '+00:00';
-- Ordinary values.
INSERT INTO all_types SET id = @base + 1,
  i8 = 1, u8 = 200, i16 = -300, u16 = 40000, i24 = -7, u24 = 9000000, i32 = 123456, u32 = 3000000000,
  i64 = -5000000000, u64 = 5000000000, zerofilled = 42, flag = TRUE, tiny1 = 6,
  dec10_0 = 128, dec18_9 = -0.000000004, dec30_4 = 12345678901234567890.0001,
  dec65_5 = 123456789012345678901234567890123456789012345678901234567890.12345, dec65_30 = 1.5, dec5_5 = 0.00128,
  udec = 12.5, f32 = 1.1, f32_fixed = 1234.567, f64 = 0.1, f64_fixed = 12345.6789,
  bit1 = 1, bit7 = b'1010101', bit12 = 0x0A01, bit64 = 0x8000000200000003, day = '2024-02-29', yr = 2024,
  t0 = '12:34:56', t1 = '12:34:56.1', t2 = '12:34:56.12', t3 = '12:34:56.123', t4 = '12:34:56.1234',
  t5 = '12:34:56.12345', t6 = '12:34:56.123456',
  dt0 = '2024-10-27 02:30:00', dt1 = '2024-10-27 02:30:00.1', dt2 = '2024-10-27 02:30:00.12',
  dt3 = '2024-10-27 02:30:00.123', dt4 = '2024-10-27 02:30:00.1234', dt5 = '2024-10-27 02:30:00.12345',
  dt6 = '2024-10-27 02:30:00.123456',
  ts0 = '2024-10-27 00:30:00', ts1 = '2024-10-27 01:30:00.1', ts2 = '2024-10-27 01:30:00.12',
  ts3 = '2024-10-27 01:30:00.123', ts4 = '2024-10-27 01:30:00.1234', ts5 = '2024-10-27 01:30:00.12345',
  ts6 = '2024-10-27 01:30:00.123456',
  ch = 'pad  ', ch_wide = 'wide é', vc = 'héllo 😀 ', vc_wide = REPEAT('é', 300), vc_bin = 'Bïn',
  tiny_text = 'tiny', txt = 'text', medium_text = 'medium', long_text = 'long',
  latin = x'8081E9', chinese = x'D6D0', wide = 'a😀é', wide_ch = 'é ', plain = 'ascii', mb3 = '中é', latin_text = 'café',
  bin = x'0102', vbin = x'00FF00', tiny_blob = x'01', blb = x'FFFE', medium_blob = x'000102', long_blob = x'DEADBEEF',
  en = 'o''k', latin_en = 'é', st = 'a,c', st64 = 'm64',
  doc = '{"b": [1, -2, 3.5, true, false, null, "é\\n\\"😀"], "aa": {"x": {}, "y": []}, "a": 70000}',
  opaque = JSON_OBJECT('d', CAST(2.50 AS DECIMAL(6,2)), 'f', 3e21, 't', CAST('2020-02-02 02:02:02' AS DATETIME)),
  geo = ST_GeomFromText('POINT(1 2)'), pt = ST_GeomFromText('POINT(1.5 -2.5)'),
  pt4326 = ST_GeomFromText('POINT(10 20)', 4326), line = ST_GeomFromText('LINESTRING(0 0,1 1)'),
  poly = ST_GeomFromText('POLYGON((0 0,1 0,1 1,0 0))'), mpt = ST_GeomFromText('MULTIPOINT(0 0,1 1)'),
  mline = ST_GeomFromText('MULTILINESTRING((0 0,1 1),(2 2,3 3))'),
  mpoly = ST_GeomFromText('MULTIPOLYGON(((0 0,1 0,1 1,0 0)))'),
  geos = ST_GeomFromText('GEOMETRYCOLLECTION(POINT(1 1),LINESTRING(0 0,1 1))'), hidden = 5;
-- The least values.
INSERT INTO all_types SET id = @base + 2,
  i8 = -128, u8 = 0, i16 = -32768, u16 = 0, i24 = -8388608, u24 = 0, i32 = -2147483648, u32 = 0,
  i64 = -9223372036854775808, u64 = 0, zerofilled = 0, flag = FALSE, tiny1 = -128,
  dec10_0 = -9999999999, dec18_9 = 0.000000128, dec30_4 = -99999999999999999999999999.9999,
  dec65_5 = -999999999999999999999999999999999999999999999999999999999999.99999,
  dec65_30 = -0.000000000000000000000000000001, dec5_5 = -0.00128, udec = 0,
  f32 = -3.402823466e38, f32_fixed = -9999.999, f64 = -1.7976931348623157e308, f64_fixed = 0,
  bit1 = 0, bit7 = 0, bit12 = 0, bit64 = 0, day = '1000-01-01', yr = 1901,
  t0 = '-838:59:59', t1 = '-00:00:00.5', t2 = '-00:00:01.01', t3 = '-00:01:00.001', t4 = '-100:00:00.0007',
  t5 = '-01:00:00.00001', t6 = '-00:00:00.000001',
  dt0 = '1000-01-01 00:00:00', dt1 = '1969-12-31 23:59:59.9', dt2 = '1582-10-10 00:00:00.01',
  dt3 = '1969-12-31 23:59:59.999', dt4 = '1000-01-01 00:00:00.0001', dt5 = '1900-01-01 00:00:00',
  dt6 = '1969-12-31 23:59:59.999999',
  ts0 = '1970-01-01 00:00:01', ts1 = '1970-01-01 00:00:01', ts2 = '1970-01-01 00:00:01.1',
  ts3 = '1970-01-01 00:00:01', ts4 = '1970-01-01 00:00:01.1', ts5 = '1970-01-01 00:00:01.001',
  ts6 = '1970-01-01 00:00:01',
  ch = '', ch_wide = '', vc = '', vc_wide = '', vc_bin = '', tiny_text = '', txt = '', medium_text = '', long_text = '',
  latin = '', chinese = '', wide = '', wide_ch = '', plain = '', mb3 = '', latin_text = '',
  bin = '', vbin = '', tiny_blob = '', blb = '', medium_blob = '', long_blob = '',
  en = 'not a label', latin_en = 'a', st = '', st64 = '', doc = 'null', opaque = '[]',
  geos = ST_GeomFromText('GEOMETRYCOLLECTION EMPTY');
-- The greatest values.
INSERT INTO all_types SET id = @base + 3,
  i8 = 127, u8 = 255, i16 = 32767, u16 = 65535, i24 = 8388607, u24 = 16777215, i32 = 2147483647, u32 = 4294967295,
  i64 = 9223372036854775807, u64 = 18446744073709551614, zerofilled = 4294967295, flag = 2, tiny1 = 127,
  dec10_0 = 9999999999, dec18_9 = 999999999.999999999, dec30_4 = 99999999999999999999999999.9999,
  dec65_5 = 999999999999999999999999999999999999999999999999999999999999.99999,
  dec65_30 = 99999999999999999999999999999999999.999999999999999999999999999999, dec5_5 = 0.99999, udec = 9999.99,
  f32 = 1.2345678, f32_fixed = 9999.999, f64 = 1.7976931348623157e308, f64_fixed = 99999999.9999,
  bit1 = 1, bit7 = 127, bit12 = 4095, bit64 = 0xFFFFFFFFFFFFFFFF, day = '9999-12-31', yr = 2155,
  t0 = '838:59:59', t1 = '24:00:00', t2 = '99:59:59.99', t3 = '100:00:00.999', t4 = '838:59:58.9999',
  t5 = '00:00:00', t6 = '838:59:59',
  dt0 = '9999-12-31 23:59:59', dt1 = '9999-12-31 23:59:59.9', dt2 = '9999-12-31 23:59:59.99',
  dt3 = '9999-12-31 23:59:59.999', dt4 = '9999-12-31 23:59:59.9999', dt5 = '9999-12-31 23:59:59.99999',
  dt6 = '9999-12-31 23:59:59.999999',
  ts0 = '2038-01-19 03:14:07', ts1 = '2038-01-19 03:14:07.9', ts2 = '2038-01-19 03:14:07.99',
  ts3 = '2038-01-19 03:14:07.999', ts4 = '2038-01-19 03:14:07.9999', ts5 = '2038-01-19 03:14:07.99999',
  ts6 = '2038-01-19 03:14:07.999999',
  ch = '😀😀😀😀😀😀😀😀', ch_wide = REPEAT('😀', 70), vc = CONCAT('q"b\\s/', x'000108090A0C0D1F7F', _utf8mb4 x'E280A8'),
  tiny_text = REPEAT('t', 255), bin = x'FFFFFFFF0000', vbin = x'2020', tiny_blob = REPEAT(x'FF', 255),
  en = 'x,y', st = 'a,b,c,ü', st64 = 'm1,m33,m64',
  doc = '[18446744073709551615, -9223372036854775808, 2147483648, -32769, 1e-7, 1.0, 1e15, 123456789.125, ""]',
  opaque = JSON_ARRAY(CAST('2020-02-02' AS DATE), CAST('-12:00:01.5' AS TIME(1)), x'CAFE', CAST(-0.001 AS DECIMAL(20,10)),
    CAST('2020-02-02 02:02:02.123456' AS DATETIME(6)), b'101'),
  geo = ST_GeomFromText('LINESTRING(10 20,11 21)', 4326);
-- NULL everywhere, also where the column has a default.
INSERT INTO all_types SET id = @base + 4, default_int = NULL, default_text = NULL, default_day = NULL;
-- Values that are often written in another form.
INSERT INTO all_types SET id = @base + 5,
  dec10_0 = 0, dec18_9 = -0.000000128, dec30_4 = -0.0129, f32 = 1e-10, f64 = 1e21, f64_fixed = 100,
  day = '0001-01-01', dt0 = '0099-01-01 00:00:00', dt6 = '0001-01-01 00:00:00', en = 'größe',
  doc = '"just a string"', opaque = '12';
INSERT INTO all_types SET id = @base + 6, f32 = 16777216, f64 = 5e-324, day = '1582-10-10', doc = 'true', opaque = '2.5';
INSERT INTO zero_dates VALUES
  (@base + 1, 0, '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00', 0,
    '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00', '0000-00-00', 0, 9),
  (@base + 2, 0, '2019-07-00', '2019-00-01 01:02:03', '2019-07-00 01:02:03', NULL, NULL, NULL,
    '2019-07-00', '2019-00-01 01:02:03', '2019-07-00 01:02:03', '2019-07-01', '2019-07-01', 2019, 9);
INSERT INTO composite_key VALUES (@base + 1, 'first', 'é"k');
INSERT INTO typed_key VALUES (-1.28, '2024-02-29', x'00FF', @base + 1, 'first');
INSERT INTO unique_key VALUES ('first', @base + 1);
INSERT INTO nullable_unique_key VALUES ('first', @base + 1);
INSERT INTO no_key VALUES (@base + 1, 'first');
INSERT INTO many_keys WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 80) SELECT @base + i FROM n;
