//! Opgate runs outside its checkout.
