//! A log's files wait in the holding folder while the table's own refuses them. They are copied home for the commit.

use std::collections::HashMap;
use std::time::Instant;

use tailrace_change::Result;

use crate::catalog::LoadedTable;
use crate::file_names::FileNames;
use crate::plan::PlannedFile;
use crate::warehouse::Warehouse;

/// The map finds each copy by its original.
#[derive(Default)]
pub struct HeldCopies(HashMap<String, (String, Instant)>);

impl HeldCopies {
    /// This method returns the file as the table is to list it.
    pub async fn of(
        &mut self,
        warehouse: &Warehouse,
        names: &FileNames,
        table: &LoadedTable,
        file: &PlannedFile,
    ) -> Result<PlannedFile> {
        let folder = file.location.rsplit_once('/').map(|(folder, _)| folder);
        if folder != warehouse.holding_folder().as_deref() {
            return Ok(file.clone());
        }
        // An older copy may have been taken for an orphan.
        let known = self
            .0
            .get(&file.location)
            .filter(|(_, made)| made.elapsed() < warehouse.config.upkeep.submit_deadline());
        if let Some((copy, _)) = known {
            return Ok(PlannedFile {
                location: copy.clone(),
                ..file.clone()
            });
        }
        let location = names.parquet(table.metadata.uuid(), &table.folder("data"), "");
        let made = Instant::now();
        warehouse.store.copy(&file.location, &location).await?;
        self.0.insert(file.location.clone(), (location.clone(), made));
        Ok(PlannedFile {
            location,
            ..file.clone()
        })
    }

    /// The table has taken these files, so their originals can go. What is left is removed as an orphan.
    pub async fn release(&mut self, warehouse: &Warehouse, files: Vec<&PlannedFile>) {
        let originals = files
            .iter()
            .filter_map(|file| Some(self.0.remove_entry(&file.location)?.0))
            .collect();
        let _ = warehouse.store.remove_all(originals).await;
    }
}
