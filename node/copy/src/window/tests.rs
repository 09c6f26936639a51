use tailrace_change::{Column, DataType, TableSchema};

use super::*;
use crate::KeyPart;

/// A cell with this number is unchanged.
const SAME: i64 = -1;

fn name() -> TableName {
    TableName::new("d", "t")
}

/// This function makes changes of a table `(id, a, b)`. Each lists the cells of its images in their order.
fn batch_of(kind: DataType, changes: &[(Op, &[i64])]) -> Batch {
    let column = |name: &str| Column {
        name: name.into(),
        kind: kind.clone(),
        nullable: false,
    };
    let mut batch = Batch::default();
    batch.add_table(&TableSchema::new(
        name(),
        ["id", "a", "b"].map(column).to_vec(),
        vec![0],
    ));
    for &(op, cells) in changes {
        let mut change = Change::new(op, 0, 0, batch.cells.len() as u32);
        if op == Op::Update && cells.len() == 3 {
            change.before = BeforeImage::Absent;
        } else if change.before == BeforeImage::Full && cells[..3].contains(&SAME) {
            change.before = BeforeImage::KeyOnly;
        }
        change.is_partial = op == Op::Update && cells[cells.len() - 3..].contains(&SAME);
        batch.changes.push(change);
        for cell in cells {
            batch.add_value(if *cell == SAME {
                Value::Unchanged
            } else {
                Value::Int(*cell)
            });
        }
    }
    batch
}

/// A round holds a chunk of a table that is being copied.
struct Round {
    window: Window,
    state: CopyState,
    kind: DataType,
}

impl Round {
    fn holding(kind: DataType, keeps_touched: bool, rows: &[[i64; 3]]) -> Self {
        let reads: Vec<_> = rows.iter().map(|row| (Op::Read, &row[..])).collect();
        let mut window = Window::default();
        window.open(keeps_touched);
        window.hold(vec![batch_of(kind.clone(), &reads)]);
        let mut state = CopyState::default();
        state.begin(&name(), false);
        Self { window, state, kind }
    }

    fn new(keeps_touched: bool, rows: &[[i64; 3]]) -> Self {
        Self::holding(DataType::Year, keeps_touched, rows)
    }

    fn log(&mut self, changes: &[(Op, &[i64])]) {
        self.window
            .record_changes(&mut self.state, &batch_of(self.kind.clone(), changes), 0);
    }

    /// This method returns the rows that the round would send, sorted.
    fn release(&mut self) -> Vec<[i64; 3]> {
        let batch = self.window.release().remove(0);
        let number = |value: Value| match value {
            Value::Int(int) => int,
            other => panic!("a copied row holds {other:?}"),
        };
        let row = |change: &Change| [0, 1, 2].map(|column| number(batch.after(change).unwrap().get(column)));
        let mut rows: Vec<_> = batch.changes.iter().map(row).collect();
        rows.sort();
        rows
    }

    fn moved_keys(&self) -> Option<Vec<Vec<KeyPart>>> {
        self.state.tables[0].moved.clone()?.keys
    }
}

fn ambiguous() -> DataType {
    DataType::Enum {
        labels: ["".into(), "a".into()].into(),
    }
}

#[test]
fn a_touched_row_is_left_to_the_log_or_else_copied_as_the_log_left_it() {
    for (keeps_touched, expected) in [(false, &[[1, 10, 0]][..]), (true, &[[1, 10, 0], [2, 22, 0]])] {
        let mut round = Round::new(keeps_touched, &[[1, 10, 0], [2, 20, 0], [3, 30, 0]]);
        round.log(&[(Op::Update, &[2, 20, 0, 2, 21, 0]), (Op::Update, &[3, 30, 0, 3, 31, 0])]);
        round.log(&[
            (Op::Update, &[2, 21, 0, 2, 22, 0]),
            (Op::Delete, &[3, 31, 0]),
            (Op::Insert, &[4, 40, 0]),
        ]);
        assert_eq!(round.release(), expected);
    }
}

#[test]
fn a_row_is_not_left_out_for_another_whose_key_reads_the_same() {
    for (keeps_touched, expected) in [(false, &[[0, 10, 0]][..]), (true, &[[0, 10, 0], [0, 22, 0]])] {
        let mut round = Round::holding(ambiguous(), keeps_touched, &[[0, 10, 0], [0, 20, 0]]);
        round.log(&[(Op::Update, &[0, 20, 0, 0, 21, 0]), (Op::Update, &[0, 21, 0, 0, 22, 0])]);
        assert_eq!(round.release(), expected);
        assert!(round.window.take_altered().is_empty());
    }
}

#[test]
fn a_whole_row_stands_for_the_copied_one_whatever_its_before_image() {
    let mut round = Round::new(false, &[[1, 10, 0], [2, 20, 0], [3, 30, 0], [4, 40, 0]]);
    round.log(&[
        (Op::Update, &[1, 11, 0]),
        (Op::Update, &[2, SAME, SAME, 9, 20, 0]),
        (Op::Delete, &[3, SAME, SAME]),
    ]);
    assert_eq!(round.release(), [[4, 40, 0]]);
    assert_eq!(round.state.tables[0].moved, None);
}

#[test]
fn partial_updates_are_merged_wherever_among_them_the_row_was_read() {
    for keeps_touched in [false, true] {
        for copied in [[1, 10, 100], [1, 11, 100], [1, 12, 100]] {
            let mut round = Round::new(keeps_touched, &[copied, [2, 20, 200]]);
            round.log(&[(Op::Update, &[1, 11, SAME])]);
            round.log(&[
                (Op::Update, &[1, SAME, SAME, 1, 12, SAME]),
                (Op::Update, &[7, 70, SAME]),
            ]);
            assert_eq!(round.release(), [[1, 12, 100], [2, 20, 200]]);
            assert_eq!(round.state.tables[0].moved, None);
        }
    }
}

#[test]
fn a_whole_change_outweighs_the_partial_updates_around_it() {
    for (keeps_touched, expected) in [(false, &[][..]), (true, &[[1, 13, 101]][..])] {
        let mut round = Round::new(keeps_touched, &[[1, 10, 100], [2, 20, 200]]);
        round.log(&[
            (Op::Update, &[1, 11, SAME]),
            (Op::Update, &[1, 12, 101]),
            (Op::Update, &[1, 13, SAME]),
        ]);
        round.log(&[(Op::Update, &[2, 21, SAME]), (Op::Delete, &[2, SAME, SAME])]);
        assert_eq!(round.release(), expected);
    }
}

#[test]
fn a_partial_update_of_the_key_drops_both_keys_and_asks_for_the_new_one() {
    for keeps_touched in [false, true] {
        let mut round = Round::new(keeps_touched, &[[1, 10, 100], [2, 10, 100], [3, 30, 300]]);
        round.log(&[
            (Op::Update, &[1, SAME, SAME, 2, 10, SAME]),
            (Op::Update, &[2, 11, SAME]),
        ]);
        assert_eq!(round.release(), [[3, 30, 300]]);
        assert_eq!(round.moved_keys(), Some(vec![vec![KeyPart::Number("2".into())]]));
        assert_eq!(round.window.take_moved(), HashSet::from([name()]));
    }
}

#[test]
fn a_position_says_that_a_row_has_moved_and_not_to_which_key() {
    let mut round = Round::new(false, &[]);
    round.window.close();
    round.log(&[(Op::Update, &[1, SAME, SAME, 4711, 10, SAME])]);
    let stored = serde_json::json!(round.state).to_string();
    assert!(!stored.contains("4711"), "{stored}");

    round.state = serde_json::from_str(&stored).unwrap();
    round.log(&[(Op::Update, &[2, SAME, SAME, 5, 20, SAME])]);
    assert!(round.state.tables[0].moved.is_some());
    assert_eq!(round.moved_keys(), None);
}

#[test]
fn a_change_that_cannot_be_followed_voids_its_table() {
    let mut truncated = Round::new(false, &[[1, 10, 100]]);
    truncated.log(&[(Op::Truncate, &[])]);

    let mut unidentified = Round::holding(ambiguous(), false, &[[0, 10, 100]]);
    unidentified.log(&[(Op::Update, &[0, 11, 100])]);

    let mut ahead = Round::new(false, &[]);
    ahead.window.open_ahead();
    ahead.log(&[(Op::Update, &[1, 11, SAME])]);

    for mut round in [truncated, unidentified, ahead] {
        assert_eq!(round.window.take_altered(), HashSet::from([name()]));
    }
}
