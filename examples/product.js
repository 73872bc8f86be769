// What search shows of a product. False takes it out of the index.
/** @param {{name: string, cents: number, hidden?: boolean}} product */
module.exports = (product) => !product.hidden && { name: product.name, price: product.cents / 100 };
