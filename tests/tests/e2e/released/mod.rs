//! Today's build keeps what each earlier release offered, and takes over what it stored.

mod interface;
mod shop;
mod upgrade;
