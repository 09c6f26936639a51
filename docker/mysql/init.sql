-- Each shard of compose.yaml runs this once: an account for Tailrace, and a shop that keeps changing.

CREATE DATABASE shop;
USE shop;

CREATE USER tailrace IDENTIFIED BY 'demo-password';
GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO tailrace;
GRANT SELECT ON shop.* TO tailrace;

CREATE TABLE customers (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  name VARCHAR(100) NOT NULL
);

CREATE TABLE orders (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  customer_id BIGINT NOT NULL,
  total_cents INT NOT NULL,
  status ENUM('placed', 'shipped') NOT NULL DEFAULT 'placed',
  placed_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP
);

INSERT INTO customers (name) VALUES ('Ada'), ('Bao'), ('Chidi'), ('Dana'), ('Emil');

CREATE EVENT place_orders ON SCHEDULE EVERY 1 SECOND DO
  INSERT INTO orders (customer_id, total_cents) SELECT id, 100 + FLOOR(RAND() * 9900) FROM customers;

CREATE EVENT ship_orders ON SCHEDULE EVERY 2 SECOND DO
  UPDATE orders SET status = 'shipped' WHERE status = 'placed';

CREATE EVENT forget_orders ON SCHEDULE EVERY 5 SECOND DO
  DELETE FROM orders WHERE placed_at < NOW() - INTERVAL 1 MINUTE;
